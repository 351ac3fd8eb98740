"""Records what later releases must stay compatible with, by running a checkout of a release.

    python -m tests.releases.record CHECKOUT tests/releases/VERSION

The folder must have a `project/`, whose run comes to a halt while HOLD is set. It gains:

    interface.json  what `interface.py` says of the release
    run.tar.xz      run/       the run folder, as SIGKILL left it at that halt
                    hub/       a Hugging Face cache with the model
                    expected/  what the release's own commands make of that run folder

The run is archived because its WAL is megabytes of repeated pages, and because opening it in place
would change it.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.runs import TUNIXCTL, tunixctl
from tests.support.tiny import write_model

# These hold the run's secret, or name the machine.
LEFT_OUT = ("token", "logs", "tensorboard")
HALT_SECONDS = 8


def offline_in(folder):
    """Options for `tunixctl`, to run it in an unpacked archive."""
    hub = {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
    return {"cwd": folder, "env": os.environ | hub}


def write_cached_model(hub):
    model, revision = hub / "models--tests--tiny", "0" * 40
    write_model(model / "snapshots" / revision, scale=0.2, hidden_size=16, intermediate_size=32)
    (model / "refs").mkdir()
    (model / "refs/main").write_text(revision)


def train_and_kill(folder):
    options = offline_in(folder)
    options["env"] |= {"HOLD": "1"}
    launcher = psutil.Popen([*TUNIXCTL, "train", "run.yaml"], **options)
    try:
        wait_for_halt(launcher, folder / "run/metrics.jsonl")
    finally:
        processes = [launcher, *launcher.children(recursive=True)]
        # All are frozen first, or some would see the others die, and shut down in good order.
        for process in processes:
            process.suspend()
        for process in processes:
            process.kill()
        psutil.wait_procs(processes, timeout=10)


def wait_for_halt(launcher, metrics):
    """Returns once a step has been published, and then none for HALT_SECONDS."""
    while launcher.poll() is None:
        written = metrics.stat() if metrics.exists() else None
        if written and written.st_size and time.time() - written.st_mtime > HALT_SECONDS:
            return
        time.sleep(0.5)
    sys.exit("The run ended before it could be killed. Make some episodes hang while HOLD is set.")


def write_expected(folder, expected):
    """`folder` is a copy, since the release's commands may change what they read."""
    options = offline_in(folder)
    expected.mkdir()
    for command, name in [("status", "status.json"), ("episodes", "episodes.jsonl")]:
        (expected / name).write_text(tunixctl(command, "run", "--json", **options).stdout)
    tunixctl("trace", "run", expected / "run.pftrace", **options)
    tunixctl("export", "run", "exported", **options)
    tunixctl("replay", "run", "--output", "replayed", **options)
    for name in ("exported", "replayed"):
        shutil.copy(folder / name / "model.safetensors", expected / f"{name}.safetensors")


def check_private(folder, token, checkout):
    paths = [Path.home(), checkout, Path(__file__).parents[2], sys.prefix]
    patterns = {
        "the run's token": re.escape(token),
        "a path of this machine": "|".join(re.escape(str(path)) for path in paths),
        # A short name also turns up by chance in weights, so look for it as a part of an address.
        "the host's name": re.escape(socket.gethostname()) + r"[/:.]\d",
    }
    for path in filter(Path.is_file, folder.rglob("*")):
        for what, pattern in patterns.items():
            if re.search(pattern.encode(), bytes(path.relative_to(folder)) + path.read_bytes()):
                sys.exit(f"{path.relative_to(folder)} holds {what}, and must not be committed.")


def without_owner(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def record_run(checkout, release):
    with tempfile.TemporaryDirectory(prefix="release-", dir="/tmp") as scratch:
        folder, copy = Path(scratch, "project"), Path(scratch, "copy")
        shutil.copytree(release / "project", folder)
        write_cached_model(folder / "hub")
        train_and_kill(folder)
        shutil.copytree(folder, copy)
        write_expected(copy, folder / "expected")

        kept = Path(scratch, "kept")
        for name in ("run", "hub", "expected"):
            shutil.copytree(folder / name, kept / name, ignore=shutil.ignore_patterns(*LEFT_OUT))
        check_private(kept, (folder / "run/token").read_text().strip(), checkout)
        with tarfile.open(release / "run.tar.xz", "w:xz", preset=9) as archive:
            for path in sorted(kept.iterdir()):
                archive.add(path, path.name, filter=without_owner)


def record_interface(release):
    command = [sys.executable, "-P", Path(__file__).with_name("interface.py")]
    (release / "interface.json").write_bytes(subprocess.check_output(command))


def main(checkout, release):
    if not (checkout / "services/tunix_console").is_dir():
        sys.exit(f"{checkout} is not a checkout of tunix-platform.")
    os.environ["PYTHONPATH"] = os.pathsep.join([str(checkout), str(checkout / "services")])
    os.environ["JAX_PLATFORMS"] = "cpu"
    record_interface(release)
    record_run(checkout, release)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
