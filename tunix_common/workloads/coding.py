"""A program, scored by tests that run in a sandbox. Tasks are rows of MBPP or HumanEval."""

import contextlib
import json
import re
import secrets
import shlex
from pathlib import Path
from typing import Any

from tunix_common.agents.reasoning import split_thought
from tunix_common.environments import EnvStepResult
from tunix_common.user_code.conversion import read_literal
from tunix_common.workloads.checks import check_counts, column
from tunix_common.workloads.code_blocks import program_in
from tunix_common.workloads.sandbox.environment import Sandboxed

_RUNNER = Path(__file__).with_name("coding_runner.py").read_text(encoding="utf-8")


class CodeEnvironment(Sandboxed):
    """A single-turn coding task. The reply's program earns 1 if it passes every test, else 0.

    A task is a row of HumanEval (`prompt`, `test`, `entry_point`) or of MBPP (`text` or `prompt`,
    and `test_list`). An MBPP row does not name its function, so the model sees the first
    `shown_tests` of its tests. The program runs in a sandbox, whose image must have `python3`.
    """

    def __init__(
        self, task: dict[str, Any] | None = None, *, shown_tests: int = 1, **kwargs: Any
    ) -> None:
        check_counts(0, shown_tests=shown_tests)
        super().__init__(task, **kwargs)
        self._shown_tests = shown_tests

    def _initial_observation(self) -> str:
        task = self.task
        if task.get("entry_point"):
            self._stub = column(task, "prompt")
            self._tests = [column(task, "test"), f"check({task['entry_point']})"]
            self._wanted = {task["entry_point"]}
            return f"Complete this Python function.\n```python\n{self._stub.strip()}\n```"
        tests = _as_list(column(task, "test_list", "entry_point"))
        if not isinstance(tests, list) or not tests:
            raise ValueError(f"`test_list` must be a list of assert statements, found {tests!r}")
        self._stub = ""
        imports = _as_list(task.get("test_imports") or [])
        self._tests = [*imports, task.get("test_setup_code") or "", *tests]
        self._wanted = set(re.findall(r"(\w+) *\(", "\n".join(tests)))
        shown = "\n".join(tests[: self._shown_tests])
        problem = str(column(task, "text", "prompt"))
        return f"{problem}\nIt must pass:\n{shown}" if shown else problem

    def _step_impl(self, action: Any) -> EnvStepResult:
        # The runner prints this random token after the last test. An exit status would not do,
        # since a program can exit with 0 before any test has run.
        proof = secrets.token_hex(16)
        job = {"program": self._program_in(str(action)), "tests": self._tests, "proof": proof}
        self._start_sandbox()
        ran = self._sandbox.run(f"python3 -c {shlex.quote(_RUNNER)}", json.dumps(job).encode())
        if not ran.text.startswith("started\n"):
            raise RuntimeError(f"the tests could not start: {ran.text[-500:]} {ran.fault}")
        passed = proof in ran.text
        info = {} if passed else {"output": f"{ran.text[8:][-500:]}{ran.fault}"}
        return EnvStepResult(None, float(passed), True, info)

    def _program_in(self, reply: str) -> str:
        # After the stub, a body completes its function and a whole function replaces it.
        return f"{self._stub}\n{program_in(split_thought(reply)[1], self._wanted)}"


def _as_list(value: Any) -> Any:
    """A CSV file holds a list as text."""
    with contextlib.suppress(ValueError):
        return read_literal(value) if isinstance(value, str) else value
    return value
