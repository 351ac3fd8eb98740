"""Decides which trainer is the run's, and which of the checkpoints on disk count.

Each trainer writes into a folder of its own, and a checkpoint counts only once it is logged here. So
a trainer that was taken for dead, but still runs, does no harm: nobody reads what it writes.

A run deletes only checkpoints that are its alone. Those that a copied run folder has inherited in a
shared `checkpoint_dir` are read, and left for the original.
"""

import json
import re

from tunix_broker.store.resuming import keys_of, owns_checkpoint_dir, why_not_again
from tunix_broker.store.run_store import RunStore
from tunix_common.config import RunConfig
from tunix_common.config.changes import differences, recipe
from tunix_common.protos.broker_pb2 import Checkpoint, Retain, TrainerHello


class Fencing:
    """Lets only the newest trainer process train, and only from weights that are this run's."""

    def __init__(self, config: RunConfig, store: RunStore) -> None:
        self._config = config
        self._store = store
        self._folder = config.checkpoint_dir.rstrip("/")
        self._recipe = recipe(keys_of(config))
        self.checkpoints = self._logged_checkpoints()
        """Oldest first."""
        self._trainer_saved = 0
        """The last checkpoint that the present trainer has restored or written."""

    @property
    def restart_step(self) -> int:
        """A restart may need the steps after this one.

        A trainer falls back on the checkpoint before the last if that is missing or damaged.
        """
        # With `keep_checkpoints: 1` the one before is the best, which may be far too old for that.
        latest = self.checkpoints[-1 if self._config.train.keep_checkpoints == 1 else -2 :]
        return min([self._trainer_saved, *(checkpoint.step for checkpoint in latest)])

    def why_unfit(self, hello: TrainerHello) -> str | None:
        """Says why this trainer would not compute the run's steps, if so."""
        if not 0 <= hello.version < self._store.open_step():
            return (
                f"The trainer holds version {hello.version}, but this run has published only "
                f"{self._store.published()}. Does it belong to another run?"
            )
        # The name becomes that of a folder.
        if not re.fullmatch(r"[\w-]{1,64}", hello.trainer, re.ASCII):
            return "A trainer's name must be 1 to 64 letters, digits, hyphens or underscores."
        ours = {key: json.dumps(value) for key, value in self._recipe.items()}
        if keys := differences(ours, hello.recipe):
            return (
                f"The trainer and the broker differ in {', '.join(keys)}. Restart both with the "
                "same run file."
            )
        return why_not_again(self._store, self._config, hello.version)

    def claim(self, trainer: str) -> bool:
        """A new trainer replaces all earlier ones. Returns False for one that has been replaced."""
        self._store.add_trainer(trainer)
        if self._store.trainers()[-1] != trainer:
            return False
        self._trainer_saved = 0
        return True

    def record(self, checkpoint: Checkpoint) -> Retain:
        """Logs a complete checkpoint, forgets the surplus ones, and says which remain."""
        trainers = self._store.trainers()
        if 0 < checkpoint.step <= self._store.published() and checkpoint.trainer in trainers:
            self._trainer_saved = checkpoint.step
            # One that was restored from an earlier checkpoint_dir is logged already, as being there.
            if not checkpoint.folder:
                folder = f"{self._folder}/{checkpoint.trainer}"
                self._store.add_checkpoint(checkpoint.step, folder)
                for step in self._surplus():
                    self._store.forget_checkpoint(step)
                self.checkpoints = self._logged_checkpoints()
        if not owns_checkpoint_dir(self._config):
            trainers = self._store.own_trainers()
        return Retain(step=checkpoint.step, checkpoints=self.checkpoints, trainers=trainers)

    def _surplus(self) -> set[int]:
        """The checkpoints that are not among the latest, and neither are nor may become the best."""
        train, steps = self._config.train, [step for step, _ in self._store.checkpoints()]
        older = set(steps[: -train.keep_checkpoints] if train.keep_checkpoints else [])
        if train.keep_best:
            older -= {self._store.reports.best_step(steps), *self._store.open_evaluations()}
        return older

    def _logged_checkpoints(self) -> list[Checkpoint]:
        checkpoints = []
        for step, path in self._store.checkpoints():
            folder, _, trainer = path.rpartition("/")
            earlier = None if folder == self._folder else folder
            checkpoints.append(Checkpoint(step=step, trainer=trainer, folder=earlier))
        return checkpoints
