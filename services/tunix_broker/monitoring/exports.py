"""Copies the figures of steps and evaluations to TensorBoard, Weights & Biases and Prometheus."""

import contextlib
import importlib.util
import json
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tunix_broker.store.reports import Series
from tunix_broker.store.run_store import RunStore
from tunix_common.config import RunConfig
from tunix_common.errors import InputError

TARGETS_FILE = "prometheus.json"
Line = dict[str, Any]
_PREFIXES: dict[Series, str] = {"steps": "", "evaluations": "eval/"}


def scalars(figures: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """The numbers in a line of metrics, under names such as `idle/reward`."""
    flat: dict[str, float] = {}
    for key, value in figures.items():
        # A sampler's name changes with each restart, and would leave a new set of curves behind.
        # So would each error's text.
        if isinstance(value, Mapping) and key not in ("samplers", "troubles"):
            flat |= scalars(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and key != "time":
            flat[prefix + key] = value
    return flat


def new_lines(run_dir: Path, seen: dict[str, int]) -> Iterator[tuple[str, Line]]:
    """Yields each line after the steps in `seen`, by series, with its prefix. Keeps `seen` current."""
    with contextlib.closing(RunStore(run_dir)) as store:
        for series, prefix in _PREFIXES.items():
            for step, metrics in store.reports.lines_after(series, seen.get(series, -1)):
                yield prefix, json.loads(metrics)
                seen[series] = step


class TensorBoard:
    """Appends each new step and evaluation to an event file in `RUN_DIR/tensorboard`."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._folder = run_dir / "tensorboard"
        # TensorBoard reads the files in the order of their names.
        self._file = self._folder / f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}"

    def update(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        # Kept with the events, so that a folder that has been deleted is written again in full.
        mark = self._folder / "written.json"
        seen = json.loads(mark.read_text()) if mark.exists() else {}
        self._folder.mkdir(exist_ok=True)
        with self._file.open("ab") as file:
            writer = RecordWriter(file)
            if not file.tell():
                writer.write(Event(file_version="brain.Event:2").SerializeToString())
            for prefix, line in new_lines(self._run_dir, seen):
                event = Event(wall_time=line["time"], step=line.pop("step"))
                for tag, value in scalars(line, prefix).items():
                    event.summary.value.add(tag=tag, simple_value=value)
                writer.write(event.SerializeToString())
        _replace(mark, seen)

    def close(self) -> None:
        pass


class WeightsAndBiases:
    """Logs each new step and evaluation to one wandb run, which a resumed run continues."""

    def __init__(self, config: RunConfig) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise InputError(
                "telemetry.wandb needs the wandb package: pip install 'tunix-platform[wandb]'"
            )
        self._config = config
        self._run: Any = None
        self._seen: dict[str, int] = {}

    def update(self) -> None:
        self._run = self._run or self._start()
        for prefix, line in new_lines(self._config.run_dir, self._seen):
            self._run.log(scalars(line, prefix))

    def _start(self) -> Any:
        import wandb

        config, settings = self._config, self._config.telemetry.wandb
        assert settings is not None
        with contextlib.closing(RunStore(config.run_dir)) as store:
            began = store.reports.began_at()
            recorded = store.config() or {}
        run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or config.run_dir.name,
            id=f"{round(began * 1e6):x}",
            resume="allow",
            dir=config.run_dir,
            # An environment's `args` may hold secrets.
            config={key: value for key, value in recorded.items() if key != "environments"},
            settings=wandb.Settings(console="off", silent=True),
        )
        run.define_metric("*", step_metric="step")
        run.define_metric("eval/*", step_metric="eval/step")
        self._seen = {t: run.summary.get(f"{prefix}step", -1) for t, prefix in _PREFIXES.items()}
        return run

    def close(self) -> None:
        if self._run:
            self._run.finish()


class PrometheusFigures:
    """The broker's own metrics: the last step's figures, and totals since the broker started."""

    def __init__(self, run_dir: Path, published: int) -> None:
        self._run_dir = run_dir
        self._seen = {"steps": published}
        self._last: dict[str, Line] = {}
        self._idle: Counter[str] = Counter()
        self._episodes: Counter[tuple[str, str]] = Counter()

    def update(self) -> None:
        for prefix, line in new_lines(self._run_dir, self._seen):
            self._last[prefix] = line
            if not prefix:
                self._idle.update(line.get("idle", {}))
                for name, figures in line.get("environments", {}).items():
                    self._episodes.update({(name, s): n for s, n in figures["statuses"].items()})

    def close(self) -> None:
        pass

    def collect(self) -> Iterator[Metric]:
        idle = CounterMetricFamily(
            "tunix_trainer_idle_seconds", "How long the trainer has waited.", labels=["cause"]
        )
        for cause, seconds in list(self._idle.items()):
            idle.add_metric([cause], seconds)
        episodes = CounterMetricFamily(
            "tunix_episodes", "Training episodes that ended.", labels=["environment", "status"]
        )
        for labels, count in list(self._episodes.items()):
            episodes.add_metric(labels, count)
        last = GaugeMetricFamily(
            "tunix_figure", "The last lines of metrics.jsonl and evals.jsonl.", labels=["name"]
        )
        for prefix, line in list(self._last.items()):
            for name, value in scalars(line, prefix).items():
                last.add_metric([name], value)
        yield from (idle, episodes, last)


def write_targets(run_dir: Path, replicas: Sequence[Mapping[str, Any]]) -> None:
    """Lists the replicas' metrics addresses, in the form of Prometheus's `file_sd_configs`."""
    targets = [
        {"targets": [replica["metrics_address"]], "labels": {"service": replica["service"]}}
        for replica in replicas
        if replica["metrics_address"]
    ]
    path = run_dir / TARGETS_FILE
    if not path.exists() or path.read_text() != json.dumps(targets):
        _replace(path, targets)


def _replace(path: Path, content: Any) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(content))
    draft.replace(path)
