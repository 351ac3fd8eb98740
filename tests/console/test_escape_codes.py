"""Escape codes from a file or an exception are spelled out on every way to the terminal."""

import logging
import sys

import pytest

from tunix_common.telemetry.logs import configure_logs
from tunix_console import cli
from tunix_console.views.transcripts import plain_console

CODE, SPELLED = "\x1b[2J", "\\x1b[2J"


def assert_spelled_out(capsys):
    printed = "".join(capsys.readouterr())
    assert SPELLED in printed and CODE not in printed


@pytest.mark.parametrize(
    ("header", "code"),
    [
        (f"a{CODE},a{CODE}", "from tunix_common.environments import TaskEnvironment"),
        ("a,b", f"raise OSError({CODE!r})"),
    ],
    ids=["a header", "an exception"],
)
def test_in_a_refusal(tmp_path, monkeypatch, capsys, header, code):
    (tmp_path / "t.csv").write_text(f"{header}\n1,2\n")
    (tmp_path / "env.py").write_text(f"{code}\nclass Env(TaskEnvironment): ...")
    (tmp_path / "run.yaml").write_text(
        "{model: m, run_dir: r, train: {steps: 1},"
        " environments: [{name: e, class: 'env.py:Env', tasks: t.csv}]}"
    )
    monkeypatch.setattr(sys, "argv", ["tunixctl", "play", str(tmp_path / "run.yaml")])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(SystemExit):
        cli.main()
    assert_spelled_out(capsys)


def test_in_a_traceback(monkeypatch, capsys):
    def fail():
        raise OSError(CODE)

    monkeypatch.setattr(cli, "app", fail)
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    assert_spelled_out(capsys)


def test_in_the_progress_of_a_run(capsys):
    plain_console().print(f"warning: {CODE}", style="yellow")
    assert_spelled_out(capsys)


def test_in_a_log(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    configure_logs("environment", "text", launched=True)
    logging.captureWarnings(False)
    logging.getLogger("tunix_environment").error("it failed", exc_info=OSError(CODE))
    assert_spelled_out(capsys)
