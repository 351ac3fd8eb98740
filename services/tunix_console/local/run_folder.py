"""Readies the run folder: sets an old run aside, or says what has changed since it last started."""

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

from tunix_broker.store.database import DATABASE_FILE
from tunix_broker.store.run_store import RunStore
from tunix_common.config import RunConfig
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
    if not (run_dir / DATABASE_FILE).exists():
        return None
    sources = [s for e in config.environments for s in (e.tasks, e.eval_tasks) if s and s.file]
    needed = [run_file.resolve(), Path.cwd(), config.model, *sources, *_code_files(config)]
    for path in map(str, needed):
        if Path(path).is_relative_to(run_dir):
            raise InputError(
                f"--fresh would move {run_dir}, which holds {path}. Change run_dir instead."
            )
    with contextlib.closing(RunStore(run_dir)) as store:
        earlier = (store.config() or {}).get("train", {}).get("checkpoint_dir")
    if earlier == config.checkpoint_dir and not Path(earlier).is_relative_to(run_dir):
        raise InputError(
            f"train.checkpoint_dir: {earlier} holds the old run's checkpoints. "
            "Give the new run another."
        )
    names = (run_dir.with_name(f"{run_dir.name}.{number}") for number in itertools.count(1))
    with sole_use(run_dir):
        return run_dir.rename(next(name for name in names if not os.path.lexists(name)))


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
