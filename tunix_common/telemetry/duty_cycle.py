"""The TPU runtime's own measure of how much of the time its chips are active."""

import importlib
import importlib.util
import logging
import threading
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from tunix_common.telemetry.names import Gauge, SpanName
from tunix_common.telemetry.recorder import Recorder

_POLL_SECONDS = 5
_log = logging.getLogger(__name__)


def has_tpu_runtime() -> bool:
    chips = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev").glob("vfio/[0-9]*")]
    return bool(chips) and importlib.util.find_spec("libtpu") is not None


def read_duty_cycle(monitoring: Any) -> float | None:
    """The mean over this host's chips, as a fraction. `monitoring` is libtpu's `tpumonitoring`."""
    percentages = [float(text) for text in monitoring.get_metric("duty_cycle_pct").data()]
    return fmean(percentages) / 100 if percentages else None


def watch_duty_cycle(notes: Recorder) -> None:
    """Keeps the gauge `duty_cycle` current from a thread, since the runtime may be slow to answer."""

    def poll() -> None:
        # JAX or the engine must be the one to load libtpu. The first span of work shows that it
        # has.
        while not any(name in notes.span_seconds for name in (SpanName.GENERATE, "optimizer_step")):
            time.sleep(_POLL_SECONDS)
        warned = False
        while True:
            try:
                value = read_duty_cycle(importlib.import_module("libtpu.sdk").tpumonitoring)
            except Exception as error:
                if not warned:
                    _log.warning("the TPU's duty cycle cannot be read: %r", error)
                value, warned = None, True
            notes.gauges[Gauge.DUTY_CYCLE] = lambda value=value: value  # type: ignore[misc]
            time.sleep(_POLL_SECONDS)

    threading.Thread(target=poll, name="duty cycle", daemon=True).start()
