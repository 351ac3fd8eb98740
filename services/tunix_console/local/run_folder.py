"""Readies the run folder: sets an old run aside, or checks it and says what has changed."""

import contextlib
import itertools
import json
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import filelock
import xxhash

from tunix_broker.store.database import DATABASE_FILE, NoRun
from tunix_broker.store.journals import last_journaled_step
from tunix_broker.store.resuming import (
    checkpoints_on_disk,
    keys_of,
    recorded_settings,
    why_not_again,
)
from tunix_broker.store.run_store import RunStore
from tunix_common.cloud_storage import open_folder
from tunix_common.config import RunConfig
from tunix_common.config.changes import changed_settings
from tunix_common.errors import InputError
from tunix_common.user_code.loading import map_references

SOURCES_FILE = "sources.json"
_OURS = re.compile(
    r"(__main__|__mp_main__|tunix_(common|console|broker|rollout|environment|sampler|trainer))\b"
)


@contextlib.contextmanager
def sole_use(run_dir: Path) -> Iterator[None]:
    """The broker holds `run.lock`. `train.lock` keeps the folder ours while the broker restarts."""
    lock = filelock.FileLock(run_dir / "train.lock", timeout=0)
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(run_dir / "run.lock", timeout=0):
            lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"{run_dir} is in use by another run. Stop it, or change run_dir."
        ) from None
    except OSError as error:
        raise InputError(f"run_dir: {run_dir} cannot be written: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def set_aside(config: RunConfig, run_file: Path) -> Path | None:
    """Renames the run folder to NAME.1, or NAME.2 and so on. Returns None if it holds no run."""
    run_dir = config.run_dir
    has_log = (run_dir / DATABASE_FILE).exists()
    if not (has_log or last_journaled_step(run_dir) or checkpoints_on_disk(config)):
        return None
    sources = [
        s
        for e in config.environments
        for s in (e.tasks, e.demonstrations, e.eval_tasks)
        if s and (s.file or s.harbor)
    ]
    needed = [run_file.resolve(), Path.cwd(), config.model, *sources, *_code_files(config)]
    for path in map(str, needed):
        if Path(path).is_relative_to(run_dir):
            raise InputError(
                f"--fresh would move {run_dir}, which holds {path}. Change run_dir instead."
            )
    earlier = recorded_settings(run_dir).get("train", {}).get("checkpoint_dir")
    if earlier == config.checkpoint_dir and not Path(earlier).is_relative_to(run_dir):
        raise InputError(
            f"train.checkpoint_dir: {earlier} holds the old run's checkpoints. "
            "Give the new run another."
        )
    names = (run_dir.with_name(f"{run_dir.name}.{number}") for number in itertools.count(1))
    with sole_use(run_dir):
        return run_dir.rename(next(name for name in names if not os.path.lexists(name)))


def published_step(run_dir: Path) -> int:
    with contextlib.suppress(NoRun), contextlib.closing(RunStore(run_dir)) as store:
        return store.published()
    return 0


def report_settings(config: RunConfig, say: Callable[[str], None]) -> None:
    """Says each setting that differs from the run's last start."""
    for key, old, new in changed_settings(recorded_settings(config.run_dir), keys_of(config)):
        old, new = (json.dumps(value, ensure_ascii=False) for value in (old, new))
        say(f"Changed since the last start: {key} was {old}, and is now {new}")


def check_checkpoints(config: RunConfig, warn: Callable[[str], None]) -> None:
    """Tells the log which checkpoints have moved or are gone, so that even a finished run has one.

    The broker cannot see the trainer's disk, and so this is done here, where both are.
    """
    try:
        store = RunStore(config.run_dir)
    except NoRun:
        return
    with contextlib.closing(store):
        logged = store.checkpoints()
        found = [(step, now) for step, then in logged if (now := _find(config, step, then))]
        left = max((step for step, _ in found), default=0)
        if left < store.saved_step():
            lost = f"the checkpoint of step {logged[-1][0]} is no longer in {logged[-1][1]}."
            if reason := why_not_again(store, config, left):
                raise InputError(f"The run cannot go on: {lost}\n{reason}")
            warn(f"{lost} The steps after step {left} are computed again from the log.")
    if found != logged:
        with contextlib.closing(RunStore(config.run_dir, write=True)) as store:
            store.forget_checkpoints(after=left)
            for step, folder in found:
                store.add_checkpoint(step, folder)
            store.commit()


def _find(config: RunConfig, step: int, logged: str) -> str | None:
    """The checkpoint's folder: in the present `checkpoint_dir`, or else where it was written."""
    moved = f"{config.checkpoint_dir.rstrip('/')}/{logged.rpartition('/')[2]}"
    try:
        return next((f for f in (moved, logged) if (open_folder(f) / str(step)).exists()), None)
    except Exception as error:  # A bucket's client has errors of its own.
        raise InputError(f"The checkpoints in {logged} cannot be listed: {error}") from error


def has_started_with(config: RunConfig, source: str, digest: str) -> bool:
    """Whether the run's last start had these rows in this source, and would have rendered them alike."""
    then, now = recorded_settings(config.run_dir), keys_of(config)
    if any(then.get(key) != now[key] for key in ("model", "rollout", "environments")):
        return False
    with contextlib.suppress(OSError, ValueError):
        return bool(json.loads((config.run_dir / SOURCES_FILE).read_bytes()).get(source) == digest)
    return False


def report_changes(
    config: RunConfig, run_file: Path, tasks: Mapping[str, str], warn: Callable[[str], None]
) -> None:
    """`tasks` has a digest for each source of tasks. The user's code must have been imported."""
    project = run_file.resolve().parent
    now = {
        os.path.relpath(path, project): xxhash.xxh3_64_hexdigest(path.read_bytes())
        for path in _code_files(config)
    } | dict(tasks)
    record = config.run_dir / SOURCES_FILE
    with sole_use(config.run_dir):
        try:
            before = json.loads(record.read_bytes())
        except (FileNotFoundError, ValueError):
            before = now
        changed = [name for name in now if before.get(name) != now[name]]
        if changed and (config.run_dir / DATABASE_FILE).exists():
            warn(
                f"changed since this run last started: {', '.join(changed)}. The run resumes, and "
                "keeps its earlier episodes and scores. To start again, add --fresh."
            )
        record.write_text(json.dumps(now, indent=1))


def _code_files(config: RunConfig) -> list[Path]:
    """The imported modules that are not installed ones, and those that an environment names."""
    library = Path(sysconfig.get_path("stdlib")).resolve()
    references: list[str] = []
    for environment in config.environments:
        references += filter(None, [environment.cls, environment.agent.cls])
        if isinstance(environment.judge, str):
            references.append(environment.judge)
        for args in (environment.args, environment.agent.args):
            map_references(args, references.append)
    named = {reference.rpartition(":")[0] for reference in references}
    files = set()
    for name, module in list(sys.modules.items()):
        # Not getattr, which makes a lazy module import things.
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        if _OURS.match(name) or not file.endswith(".py"):
            continue
        if name in named or not ("-packages" in file or library in Path(file).resolve().parents):
            files.add(Path(file).resolve())
    return sorted(filter(Path.is_file, files))
