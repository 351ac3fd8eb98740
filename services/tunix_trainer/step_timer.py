"""Times the trainer's work. Steps follow each other with no gap, so every second is in one step."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from tunix_common.protos.broker_pb2 import StepApplied
from tunix_common.protos.episode_pb2 import Span
from tunix_common.telemetry import recorder
from tunix_common.telemetry.names import CAUSES, Cause

T = TypeVar("T")


class StepTimer:
    """Collects the spans of the current step, for the report that the broker gets at its end."""

    def __init__(self) -> None:
        self._began = time.time()
        self._spans: list[Span] = []

    def run(self, name: str, step: int, function: Callable[..., T], *arguments: Any) -> T:
        """Calls the function, which keeps the trainer busy until it returns."""
        totals = recorder.current.get().span_seconds
        before = totals.get(Cause.COMPILE, 0)
        with recorder.span(name, f"step {step}") as span:
            result = function(*arguments)
        # The chips are idle while XLA compiles, which comes before the work that needed it.
        began = min(span.start + (totals.get(Cause.COMPILE, 0) - before), span.end)
        if totals.get(Cause.COMPILE, 0) > before:
            self._spans.append(Span(name=Cause.COMPILE, start=span.start, end=began))
        self._spans.append(Span(name=name, start=began, end=span.end))
        return result

    def wait_for(self, name: str, step: int, launched: float, wait: Callable[[], object]) -> None:
        """Waits for work that the devices were given at the time `launched`.

        They began it then, or when they finished the work before it. So call this in that order.
        """
        with recorder.span(name, f"step {step}") as span:
            span.start = max(launched, self._spans[-1].end if self._spans else self._began)
            wait()
        self._spans.append(Span(name=name, start=span.start, end=span.end))

    @contextlib.contextmanager
    def waiting(self, cause: Cause, detail: str) -> Iterator[None]:
        """Around something that keeps the trainer from computing, and so counts as idle time."""
        with recorder.span(cause, detail) as span:
            yield
        self._spans.append(Span(name=cause, start=span.start, end=span.end, detail=detail))

    def report(self, step: int, metrics: Mapping[str, float]) -> StepApplied:
        """Ends the step, and begins the next."""
        whole = Span(name="step", start=self._began, end=time.time())
        busy = sum(span.end - span.start for span in self._spans if span.name not in CAUSES)
        share = min(busy / max(whole.end - whole.start, 1e-9), 1)
        applied = StepApplied(
            step=step, metrics={**metrics, "trainer_busy": share}, spans=[whole, *self._spans]
        )
        recorder.to_broker_clock(applied.spans)
        self._began, self._spans = whole.end, []
        return applied
