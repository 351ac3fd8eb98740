"""What the broker reads before it starts: the tasks, and the size of the model's vocabulary."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunix_broker.tasks import Tasks, open_tasks
from tunix_common.config import EnvironmentConfig, RunConfig
from tunix_common.models.hub import model_folder, read_config


@dataclass(frozen=True)
class Inputs:
    tasks: Mapping[str, Sequence[str]]
    eval_tasks: Mapping[str, Sequence[str]]
    vocabulary: int


def read_inputs(config: RunConfig) -> Inputs:
    environments = config.environments
    return Inputs(
        {e.name: open_source(config, e, "tasks") for e in environments},
        {e.name: open_source(config, e, "eval_tasks") for e in environments if e.eval_tasks},
        read_config(model_folder(config.model))["vocab_size"],
    )


def open_source(config: RunConfig, environment: EnvironmentConfig, key: str) -> Tasks:
    """`key` is `tasks` or `eval_tasks`."""
    # Each has a seed of its own, so that one generator can serve for training and evaluation.
    seed = zlib.crc32(f"{config.seed} {environment.name} {key}".encode())
    return open_tasks(getattr(environment, key), seed)
