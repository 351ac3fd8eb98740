"""SWE-bench: the model edits a repository, and its patch is graded by the `swebench` package.

The model's container never holds the gold patch, the hidden tests or the repository's history. Only
its patch leaves it. That is applied in a new container, without its changes to tests or their set-up.
"""

import shlex
import tempfile
from pathlib import Path
from typing import Any

from tunix_common.errors import InputError
from tunix_common.workloads.checks import check_counts, column, require
from tunix_common.workloads.sandbox.environment import SandboxEnvironment
from tunix_common.workloads.sandbox.tools import write_command

_SET_UP_SECONDS = 300
_UNAPPLIED = "The test patch failed."
_ACTIVATE = "/opt/miniconda3/bin/activate"
# An image's git history may include the fix, so replace it with a single commit.
_FORGET_HISTORY = """
git ls-files -z > /tmp/tracked && rm -rf .git && git init -q . || exit
xargs -0 git add -f -- < /tmp/tracked 2> /dev/null
rm /tmp/tracked
git add -A && git -c user.name=start -c user.email=start@localhost commit -qm start || exit
git rev-parse HEAD
"""
_TEST_FILES = (
    *("test/*", "tests/*", "testing/*", "test_*.py", "*_test.py", "*_test.go", "*.test.*"),
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini"),
    *("setup.cfg", "setup.py", "pyproject.toml", "pytest.py", "pytest/*", "_pytest/*"),
    *("sitecustomize.py", "usercustomize.py", "*.pth", "*.pyc", "*.dist-info/*", "*.egg-info/*"),
)


class SweBenchEnvironment(SandboxEnvironment):
    """A SWE-bench task: the model resolves an issue with the sandbox's shell and file tools.

    A task is a row of a SWE-bench dataset, or a repository of your own with an `image` and a
    `test_command`. When the episode ends, the model's diff is graded in a new container. It earns 1
    if every test of FAIL_TO_PASS and PASS_TO_PASS passes, else 0. Needs the `swebench` extra.

    A published row needs `image`, `eval_script` and `log_parser`, as `swebench` 5 reads them. A row
    of your own may add `test_patch`, the gold `patch`, `workdir`, a `base_commit` to check out, and
    a `log_parser`. The default parser needs `pytest -rA`, and the image needs git.

    An empty diff, one that does not apply, and tests that outlast `test_timeout` earn 0. The image
    files of multimodal instances are not fetched.
    """

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        max_steps: int = 50,
        test_timeout: int = 1800,
        **kwargs: Any,
    ) -> None:
        check_counts(test_timeout=test_timeout)
        super().__init__(task, max_steps=max_steps, **kwargs)
        self._test_timeout = test_timeout
        self._folder = self.task.get("workdir") or "/testbed"
        self._prelude = (
            f"[ -f {_ACTIVATE} ] && . {_ACTIVATE} testbed 2> /dev/null\n"
            f"cd {shlex.quote(self._folder)} || exit\n"
        )

    @classmethod
    def start_host(cls, args: dict[str, Any]) -> None:
        require("swebench.harness", "swebench")
        super().start_host(args)

    def _initial_observation(self) -> str:
        problem = column(self.task, "problem_statement")
        self._spec = _test_spec(self.task)
        self._check_out()
        ran = self._must_run(self._prelude + _FORGET_HISTORY, timeout=_SET_UP_SECONDS)
        self._start = ran.text.split()[-1]
        return (
            f"Resolve this issue by editing the repository in {self._folder}. Changes to tests are "
            f"ignored. When you are done, reply without a tool call.\n\n{problem}"
        )

    def _check_out(self) -> None:
        """Starts a new container at the task's commit.

        SWE-bench's own images are already there. A custom image may serve many tasks.
        """
        self._start_sandbox()
        if self.task.get("test_command") and (commit := self.task.get("base_commit")):
            command = f"{self._prelude}git checkout -qf {shlex.quote(commit)}"
            self._must_run(command, timeout=_SET_UP_SECONDS)

    def final_reward_fn(self) -> float:
        diff = f"git diff --cached --binary --no-renames --no-color --no-ext-diff {self._start}"
        # One path that git refuses, such as a scratch repository, must not lose the whole patch.
        patch = self._grade_with(f"{{ git add -A --ignore-errors; {diff}; }} 2> /dev/null")
        if patch.status != 0 or not patch.output:
            return 0.0
        self._check_out()
        applying = shlex.join(["git", "apply", *self._filters()])
        if self._grade_with(applying, patch.output).status != 0:
            return 0.0
        self._must_run(write_command("/tmp/eval.sh"), self._spec.eval_script.encode())
        tested = self._grade_with("bash /tmp/eval.sh", timeout=self._test_timeout)
        if _UNAPPLIED in tested.text.splitlines():
            raise RuntimeError(f"the task's `test_patch` does not apply: {tested.text[-500:]}")
        return float(tested.status is not None and _is_resolved(self._spec, tested.text))

    def _filters(self) -> list[str]:
        """Options for `git apply` that drop the model's changes to tests and their set-up.

        The first pattern that matches a file decides. A file that the gold patch changes is
        allowed, unless the test patch changes it too.
        """
        return [
            *(f"--exclude={path}" for path in _files_in(self.task.get("test_patch"))),
            *(f"--include={path}" for path in _files_in(self.task.get("patch"))),
            *(f"--exclude={under}{pattern}" for pattern in _TEST_FILES for under in ("", "*/")),
            "--include=*",
        ]


def _test_spec(task: dict[str, Any]) -> Any:
    harness = require("swebench.harness", "swebench")
    script = task.get("eval_script")
    if command := task.get("test_command"):
        script = _own_script(task.get("test_patch"), command)
    elif not script:
        raise InputError(
            "The task has neither `eval_script` nor `test_command`. Use a dataset in the format of "
            "swebench 5, or add `test_command`, `log_parser` and `image`."
        )
    usual = {"instance_id": "task", "image": "", "repo": "", "version": "", "PASS_TO_PASS": []}
    usual |= {"log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}
    given = {key: value for key, value in task.items() if value}
    needed = {"eval_script": script, "FAIL_TO_PASS": column(task, "FAIL_TO_PASS")}
    spec = harness.utils.make_test_spec(usual | given | needed)
    if not spec.FAIL_TO_PASS:
        raise InputError("The task's FAIL_TO_PASS is empty, so any patch would resolve it.")
    if spec.log_parser not in (parsers := harness.log_parsers.PARSER_REGISTRY):
        raise InputError(
            f"`log_parser` is `{spec.log_parser}`, and not one of {', '.join(parsers)}."
        )
    return spec


def _own_script(test_patch: str | None, command: str) -> str:
    marks = require("swebench.harness.constants", "swebench")
    # With tracing on, the patch and the marks would be in the log that is parsed.
    lines = ["set +x"]
    if test_patch:
        patch = shlex.quote(test_patch.removesuffix("\n"))
        lines += [f"printf '%s\\n' {patch} | git apply || {{ echo {_UNAPPLIED}; exit; }}"]
    lines += [f"echo '{marks.START_TEST_OUTPUT}'", command, f"echo '{marks.END_TEST_OUTPUT}'"]
    return "\n".join(lines)


def _files_in(patch: str | None) -> list[str]:
    files = require("unidiff", "swebench").PatchSet(patch or "")
    names = {name for file in files for name in (file.source_file, file.target_file)}
    return sorted(name[2:] for name in names if name != "/dev/null")


def _is_resolved(spec: Any, log: str) -> bool:
    grading = require("swebench.harness.grading", "swebench")
    prediction = {"instance_id": spec.instance_id, "model_patch": ""}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "log")).write_text(log)
        report = grading.get_eval_report(spec, prediction, str(path), include_tests_status=False)
    return bool(report[spec.instance_id]["resolved"])
