"""Collects the tasks that a Python function yields."""

import contextlib
import copy
import random
import traceback
from collections.abc import Iterator

import numpy as np

from tunix_broker.tasks.readers.rows import Reading, Rows
from tunix_common.errors import InputError
from tunix_common.user_code.loading import load_object

MAX_TASKS = 2_000_000
"""Without a `limit`, a generator that yields more is taken to be endless."""


def read_generator(reference: str, reading: Reading, seed: int) -> Rows:
    source = reading.source
    function = load_object(reference)
    reading.unit = "task"
    number = 0
    try:
        with _seeded(seed):
            for number, task in enumerate(function(**copy.deepcopy(source.args)), 1):
                if number > MAX_TASKS and source.limit is None:
                    break
                yield number, task
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise reading.error(number + 1, f"{type(error).__name__}: {error}{where}.") from error
    if number > MAX_TASKS and source.limit is None:
        raise InputError(
            f"{source} has not ended after {MAX_TASKS:,} tasks. Say how many to take, as in "
            "`tasks: {generator: ..., limit: 10000}`."
        )


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds `random` and `numpy.random` for the block, so a restart gets the same tasks."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
