"""Decides which trainer is the run's, and which of the checkpoints on disk count.

Each trainer writes into a folder of its own, and a checkpoint counts only once it is logged here. So
a trainer that was given up for dead can write what it likes: nobody will read it.
"""

import json
import re
from pathlib import Path

from tunix_broker.protocol.refusals import Refused, Replaced
from tunix_broker.store.resuming import changes_since, keys_of
from tunix_broker.store.run_store import RunStore
from tunix_common.config import RunConfig
from tunix_common.config.changes import differences, recipe
from tunix_common.protos.broker_pb2 import Checkpoint, Retain, TrainerHello


class Fencing:
    def __init__(self, config: RunConfig, store: RunStore) -> None:
        self._config = config
        self._store = store
        self._recipe = recipe(keys_of(config))
        self.checkpoints = self._logged_checkpoints()
        """Oldest first."""

    def admit(self, hello: TrainerHello) -> None:
        """Makes this trainer the run's, in place of any other, or raises why it cannot be."""
        # The name becomes that of a folder.
        if not re.fullmatch(r"[\w-]{1,64}", hello.trainer, re.ASCII):
            raise Refused(
                "A trainer's name must be 1 to 64 letters, digits, hyphens or underscores."
            )
        ours = {key: json.dumps(value) for key, value in self._recipe.items()}
        if keys := differences(ours, hello.recipe):
            raise Refused(
                f"The trainer and the broker differ in {', '.join(keys)}. Restart both with the "
                "same run file."
            )
        if keys := changes_since(self._store, hello.version, self._recipe):
            raise Refused(
                f"The trainer starts from version {hello.version}, but some of the steps since were "
                f"taken with another {' and '.join(keys)}. Put the last checkpoint back in "
                f"{self._config.checkpoint_dir}."
            )
        self._store.db.execute("INSERT OR IGNORE INTO trainers (name) VALUES (?)", (hello.trainer,))
        if self._store.value("SELECT name FROM trainers ORDER BY id DESC") != hello.trainer:
            raise Replaced("Another trainer has taken this one's place.")

    def record(self, checkpoint: Checkpoint) -> Retain:
        """Logs a complete checkpoint, forgets the surplus ones, and says which remain."""
        store = self._store
        writers = [name for (name,) in store.rows("SELECT name FROM trainers")]
        if 0 < checkpoint.step <= store.published() and checkpoint.trainer in writers:
            folder = f"{self._config.checkpoint_dir.rstrip('/')}/{checkpoint.trainer}"
            if Path(folder).is_relative_to(store.run_dir):
                folder = str(Path(folder).relative_to(store.run_dir))
            store.db.execute(
                "INSERT OR REPLACE INTO checkpoints VALUES (?, ?)", (checkpoint.step, folder)
            )
            store.db.execute(
                """DELETE FROM checkpoints
                   WHERE step NOT IN (SELECT step FROM checkpoints ORDER BY step DESC LIMIT ?)""",
                (self._config.train.keep_checkpoints or -1,),
            )
            self.checkpoints = self._logged_checkpoints()
        return Retain(step=checkpoint.step, checkpoints=self.checkpoints, trainers=writers)

    def _logged_checkpoints(self) -> list[Checkpoint]:
        return [
            Checkpoint(step=step, trainer=folder.rpartition("/")[2])
            for step, folder in self._store.checkpoints()
        ]
