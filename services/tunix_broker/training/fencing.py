"""Decides which trainer is the run's, and which of the checkpoints on disk count.

Each trainer writes into a folder of its own, and a checkpoint counts only once it is logged here. So
a trainer that was taken for dead, but still runs, does no harm: nobody reads what it writes.
"""

import json
import re

from tunix_broker.store.resuming import changes_since, keys_of
from tunix_broker.store.run_store import RunStore
from tunix_common.config import RunConfig
from tunix_common.config.changes import differences, recipe
from tunix_common.protos.broker_pb2 import Checkpoint, Retain, TrainerHello


class Fencing:
    """Lets only the newest trainer process train, and only from weights that are this run's."""

    def __init__(self, config: RunConfig, store: RunStore) -> None:
        self._config = config
        self._store = store
        self._recipe = recipe(keys_of(config))
        self.checkpoints = self._logged_checkpoints()
        """Oldest first."""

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
        if keys := changes_since(self._store, hello.version, self._recipe):
            return (
                f"The trainer starts from version {hello.version}, but some of the steps since were "
                f"taken with another {' and '.join(keys)}. Put the last checkpoint back in "
                f"{self._config.checkpoint_dir}."
            )
        return None

    def claim(self, trainer: str) -> bool:
        """A new trainer replaces all earlier ones. Returns False for one that has been replaced."""
        self._store.add_trainer(trainer)
        return self._store.trainers()[-1] == trainer

    def record(self, checkpoint: Checkpoint) -> Retain:
        """Logs a complete checkpoint, forgets the surplus ones, and says which remain."""
        trainers = self._store.trainers()
        if 0 < checkpoint.step <= self._store.published() and checkpoint.trainer in trainers:
            folder = f"{self._config.checkpoint_dir.rstrip('/')}/{checkpoint.trainer}"
            self._store.add_checkpoint(checkpoint.step, folder, self._config.train.keep_checkpoints)
            self.checkpoints = self._logged_checkpoints()
        return Retain(step=checkpoint.step, checkpoints=self.checkpoints, trainers=trainers)

    def _logged_checkpoints(self) -> list[Checkpoint]:
        return [
            Checkpoint(step=step, trainer=folder.rpartition("/")[2])
            for step, folder in self._store.checkpoints()
        ]
