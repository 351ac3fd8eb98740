"""What the broker reads before it starts: the tasks, and what episodes must fit in the model."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunix_broker.tasks import Tasks, open_tasks
from tunix_broker.tasks.demonstrations import open_demonstrations
from tunix_common.config import EnvironmentConfig, RunConfig
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.routes import RouteFormat, replayed_routes


@dataclass(frozen=True)
class Inputs:
    """What the broker reads once at start-up, and keeps for the whole run.

    `tasks` and `eval_tasks` map an environment's name to its tasks, each a JSON text. Demonstrations
    count as `tasks`. `vocabulary` is the number of token ids, against which episodes are checked.
    """

    tasks: Mapping[str, Sequence[str]]
    eval_tasks: Mapping[str, Sequence[str]]
    vocabulary: int
    routes: RouteFormat | None = None
    """Set if episodes carry their routes through the experts."""


def read_inputs(config: RunConfig) -> Inputs:
    training: dict[str, Tasks] = {}
    held_out: dict[str, Tasks] = {}
    for environment in config.environments:
        for key in config.sources_of(environment):
            opened = held_out if key == "eval_tasks" else training
            opened[environment.name] = open_source(config, environment, key)
    if config.eval.api:
        # Episodes that were played through an API have no tokens.
        return Inputs(training, held_out, vocabulary=0)
    model = read_model_config(model_folder(config.model))
    return Inputs(training, held_out, model.vocabulary, replayed_routes(config, model))


def open_source(config: RunConfig, environment: EnvironmentConfig, key: str) -> Tasks:
    """Opens an environment's `tasks`, `demonstrations` or `eval_tasks`, as `key` says."""
    # Each source has its own seed, so that one generator function yields different tasks for
    # training and for evaluation.
    seed = zlib.crc32(f"{config.seed} {environment.name} {key}".encode())
    open_rows = open_demonstrations if key == "demonstrations" else open_tasks
    return open_rows(getattr(environment, key), seed)
