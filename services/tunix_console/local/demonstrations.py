"""Renders every demonstration before a run starts, so that all that cannot be trained are named."""

import concurrent.futures
import contextlib
import multiprocessing
import os
from collections.abc import Callable, Generator, Sequence

from tunix_common.config import EnvironmentConfig, RunConfig
from tunix_common.errors import InputError
from tunix_common.models.hub import model_folder
from tunix_common.terminal import printable
from tunix_rollout.demonstrations import Demonstrator, Unfit

_NAMED = 10
_BATCH = 128
# A process takes as long to start as so many take to render.
_WORTH_A_PROCESS = 5000
_MOST_PROCESSES = 32

_Fault = tuple[str, int]
"""The message of an `Unfit`, and its tokens."""

_demonstrator: Demonstrator
"""Each process has one."""


def check_demonstrations(
    config: RunConfig,
    environment: EnvironmentConfig,
    demonstrations: Sequence[str],
    say: Callable[[str], None],
) -> None:
    """Raises InputError, with the first few that are unfit and the length that would hold them."""
    named: list[str] = []
    count = longest = 0
    with contextlib.closing(_faults(config, environment, demonstrations, say)) as faults:
        for problem, tokens in faults:
            count, longest = count + 1, max(longest, tokens)
            if count <= _NAMED:
                named.append(f"\n  {environment.demonstrations}, {printable(problem)}.")
    if count:
        more = f"\n  And {count - _NAMED:,} more." if count > _NAMED else ""
        cure = f", or raise rollout.max_episode_tokens to {longest}" if longest else ""
        raise InputError(
            f"{count:,} of the {len(demonstrations):,} demonstrations of `{environment.name}` cannot "
            f"be trained:{''.join(named)}{more}\nMend or remove those rows{cure}."
        )


def _faults(
    config: RunConfig,
    environment: EnvironmentConfig,
    demonstrations: Sequence[str],
    say: Callable[[str], None],
) -> Generator[_Fault, None, None]:
    total = len(demonstrations)
    # Here first, since a pool would hide why its processes cannot start.
    _prepare(config, environment)
    processes = min(os.cpu_count() or 1, total // _WORTH_A_PROCESS, _MOST_PROCESSES)
    if total > _WORTH_A_PROCESS:
        say(f"{environment.name}: checking that each demonstration fits")
    if processes < 2:
        yield from filter(None, map(_fault_of, demonstrations))
        return
    with concurrent.futures.ProcessPoolExecutor(
        processes, multiprocessing.get_context("spawn"), _prepare, (config, environment)
    ) as pool:
        # A few batches at a time, since `map` would read all of them into memory.
        at_once = 8 * processes * _BATCH
        for start in range(0, total, at_once):
            texts = [demonstrations[place] for place in range(start, min(start + at_once, total))]
            yield from filter(None, pool.map(_fault_of, texts, chunksize=_BATCH))


def _prepare(config: RunConfig, environment: EnvironmentConfig) -> None:
    from tunix_rollout.tokens.chat import Chat  # It imports transformers, which takes seconds.

    global _demonstrator
    chat = Chat(model_folder(config.model), config.rollout.template_args)
    _demonstrator = Demonstrator(config, environment, chat)


def _fault_of(task_json: str) -> _Fault | None:
    try:
        _demonstrator.render(task_json)
    except Unfit as unfit:
        return str(unfit), unfit.tokens
    return None
