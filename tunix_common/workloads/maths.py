"""Maths questions, whose answers math-verify checks.

An answer such as 9^9^9^9 can hold the GIL for ever, and math-verify's own timeouts work only in a
main thread. So the checks run in a few reused subprocesses, each under a limit on CPU time.
"""

import contextlib
import re
from pathlib import Path
from typing import Any

from tunix_common.agents.messages import prompt_column, read_messages
from tunix_common.agents.reasoning import split_thought
from tunix_common.environments import BaseTaskEnv, EnvStepResult
from tunix_common.errors import InputError
from tunix_common.user_code.conversion import read_literal, to_json
from tunix_common.workloads.checks import column, require, trial_instance
from tunix_common.workloads.workers import OutOfCpuTime, Workers

_QUESTION_COLUMNS = ("question", "problem", "prompt")
_CPU_SECONDS = 5.0
_checkers = Workers(Path(__file__).with_name("maths_checker.py"), str(_CPU_SECONDS))


class MathEnvironment(BaseTaskEnv):
    """A single-turn maths question. The reply earns 1 if its answer equals the task's, else 0.

    A task has a `question`, `problem` or `prompt`, which may be messages, and an `answer`, which may
    be a GSM8K solution. Rows in verl's layout work too. Equivalent forms count as equal. The think
    block is ignored, and a reply whose check runs out of CPU time earns 0. Needs the `math` extra.

    A decimal must match to 6 places, and to 4 significant digits if that is more. `instructions`
    follows the question, and by default asks for a boxed answer.
    """

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        instructions: str = "Put your final answer in \\boxed{}.",
        **kwargs: Any,
    ) -> None:
        super().__init__(task, **kwargs)
        self._instructions = instructions

    @classmethod
    def start_host(cls, args: dict[str, Any]) -> None:
        trial_instance(cls, args)
        require("math_verify", "math")

    def _initial_observation(self) -> Any:
        self._answer = _answer_in(column(self.task, "answer", "reward_model"))
        name = prompt_column(self.task, _QUESTION_COLUMNS)
        question = column(self.task, name) if name else column(self.task, *_QUESTION_COLUMNS)
        if not (messages := read_messages(question)):
            return f"{question}\n{self._instructions}".strip()
        if asked := [message for message in messages if message["role"] == "user"]:
            asked[-1]["content"] = f"{asked[-1]['content']}\n{self._instructions}".strip()
        return {"prompt": messages}

    def _step_impl(self, action: Any) -> EnvStepResult:
        return EnvStepResult(None, float(_agree(self._answer, split_thought(str(action))[1])), True)


def _answer_in(value: Any) -> str:
    """The text of a task's answer, out of whatever its data set has wrapped it in."""
    match value:
        case {"ground_truth": inner} | [inner]:
            return _answer_in(inner)
        case str() if re.match(r"""\s*(\[\s*["']|\{.*["']ground_truth["'])""", value):
            # A CSV file holds a list or an object as text.
            with contextlib.suppress(ValueError):
                return _answer_in(read_literal(value))
        case dict() | list() | None | "":
            raise InputError(
                f"The task's answer must be one text or number, found {to_json(value)[:100]}."
            )
    # GSM8K's `answer` is a worked solution that ends in `#### 1,234`.
    answer = str(value).rpartition("####")[2].strip()
    is_grouped = re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", answer)
    return answer.replace(",", "") if is_grouped else answer


def _agree(answer: str, reply: str) -> bool:
    try:
        verdict = _checkers.ask([answer, reply])
    except OutOfCpuTime:
        return False
    if verdict is None:
        raise ValueError(f"math-verify cannot read the task's answer, `{answer}`")
    return bool(verdict)
