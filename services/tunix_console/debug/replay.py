"""Joins the broker's feed to the trainer's learner in one process, and changes nothing on disk."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from pydantic import ValidationError

from tunix_broker.store.run_store import RunStore
from tunix_broker.training.feed import Feed
from tunix_common.config import RunConfig
from tunix_common.config.changes import TUNABLE, differences, recipe
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.routes import replayed_routes
from tunix_common.models.tensors import StoredTensors
from tunix_common.protos.broker_pb2 import Checkpoint
from tunix_trainer.checkpoints import CheckpointError, Checkpoints, read_params
from tunix_trainer.export import export
from tunix_trainer.learning.learner import Learner


class ReplayStore(RunStore):
    """Lets the feed pack anew a step that was laid out for another mesh, and records none of it."""

    def add_layout(self, *_: Any, **__: Any) -> None:
        pass

    def forget_layouts(self, step: int) -> None:
        pass


class Replay:
    """Takes a run's logged steps again, from a checkpoint or from the model."""

    def __init__(self, store: ReplayStore, start: int | None, end: int | None = None) -> None:
        self._store = store
        if not (published := store.published()):
            raise InputError(f"{store.run_dir} has no step to replay yet.")
        self.end = published if end is None else end
        if not 1 <= self.end <= published:
            raise InputError(f"--step: the run has the steps 1 to {published}, and no step {end}.")
        if start is not None and end is not None and start > end:
            raise InputError(f"--from {start} comes after --step {end}.")
        self._kept = {step: folder for step, folder in store.checkpoints() if _exists(step, folder)}
        dropped = store.retention.last_step_dropped()
        earlier = [step for step in self._kept if dropped <= step < self.end]
        self.start = min(earlier, default=0) if start is None else start
        if self.start < dropped:
            cure = f"Use --from {min(earlier)}." if earlier else "No later checkpoint is left."
            raise InputError(
                f"The episodes up to step {dropped} were dropped, under episodes.keep_steps with no "
                f"archive, so a replay cannot start before that. {cure}"
            )
        if self.start not in (0, *self._kept):
            choices = ", ".join(map(str, (0, *self._kept)))
            raise InputError(f"--from: step {start} has no checkpoint. Choose from {choices}.")
        self._config = self._config_of(self.start + 1)
        self._learner: Learner

    def compare(self) -> Iterator[tuple[int, float]]:
        """Takes the steps. For each that has a checkpoint, yields the largest difference from it."""
        model = read_model_config(model_folder(self._config.model))
        tensors = StoredTensors(model_folder(self._config.model, weights=True), model)
        self._learner = Learner(self._config, model)
        self._begin(tensors)
        for step in range(self.start + 1, self.end + 1):
            if (config := self._config_of(step)) != self._config:
                state, self._config = self._learner.state, config
                self._learner = Learner(config, model)
                self._learner.load_frozen(tensors)
                self._learner.state, self._learner.version = state, step - 1
            routes = replayed_routes(config, model)
            feed = Feed(config, self._store, step - 1, self._learner.buckets, routes=routes)
            while (message := feed.next()) and message.HasField("micro_batch"):
                self._learner.accumulate(message.micro_batch)
            assert message is not None
            self._learner.apply(message.close.denominator)
            if step in self._kept:
                yield step, self._gap(step)

    def export(self, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.absolute()) as folder:
            checkpoints = Checkpoints(folder, "replay")
            checkpoints.begin_save(self.end, self._learner.state)
            checkpoints.wait()
            config = self._config
            export(config.model, f"{folder}/replay", self.end, target, config.train.lora)

    def _begin(self, tensors: StoredTensors) -> None:
        learner = self._learner
        if not self.start:
            return learner.start_from(tensors)
        learner.load_frozen(tensors)
        checkpoints, checkpoint = _open(self.start, self._kept[self.start])
        try:
            learner.state = checkpoints.restore(checkpoint, learner.shapes)
        except CheckpointError as error:
            raise InputError(str(error)) from error
        learner.version = self.start

    def _gap(self, step: int) -> float:
        ours = self._learner.state.params
        shapes = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in ours.items()}
        saved = read_params(self._kept[step], step, shapes)
        return float(np.max([np.max(np.abs(np.asarray(ours[n]) - saved[n])) for n in saved]))

    def _config_of(self, step: int) -> RunConfig:
        """The last run file, whose paths are the likeliest to be right, with this step's settings."""
        keys, then = self._store.config() or {}, self._store.config_at(step)
        changed = TUNABLE.intersection(differences(recipe(then), recipe(keys)))
        names = [key.removeprefix("train.") for key in changed] + ["steps", "epochs", "buckets"]
        keys["train"] |= {name: then["train"][name] for name in [*names, "remat", "mesh"]}
        keys["rollout"]["max_episode_tokens"] = then["rollout"]["max_episode_tokens"]
        keys["precision"] = then["precision"]
        # The mesh is this machine's, unless the run's own fits it.
        sizes = [size or 1 for size in keys["train"]["mesh"].values()]
        if keys["train"].pop("hosts") > 1 or jax.device_count() % np.prod(sizes):
            del keys["train"]["mesh"]
        try:
            return RunConfig.model_validate(keys)
        except ValidationError as error:
            raise InputError(
                f"The run file that {self._store.run_dir} records does not work here: "
                f"{error.errors()[0]['msg']}. If the project has moved, resume the run there once."
            ) from error


def _open(step: int, folder: str) -> tuple[Checkpoints, Checkpoint]:
    root, _, trainer = folder.rpartition("/")
    return Checkpoints(root, trainer), Checkpoint(step=step, trainer=trainer)


def _exists(step: int, folder: str) -> bool:
    checkpoints, checkpoint = _open(step, folder)
    return checkpoints.exists(checkpoint)
