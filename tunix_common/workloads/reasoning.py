"""reasoning-gym's generated questions, scored by its own scorers.

Some of those run the answer as Python. So a scorer runs on the host only if its source is known not
to, which holds for one version of the package. All others run in a sandbox, or not at all.
"""

import importlib.metadata
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunix_common.agents.reasoning import split_thought
from tunix_common.environments import EnvStepResult
from tunix_common.errors import InputError
from tunix_common.workloads.checks import trial_instance
from tunix_common.workloads.sandbox.box import STOPPED
from tunix_common.workloads.sandbox.environment import Sandboxed
from tunix_common.workloads.sandbox.tools import show
from tunix_common.workloads.workers import OutOfCpuTime, Workers

CHECKED_VERSION = "0.1.25"
"""Before raising this, read the new scorers, and run the test that watches what each one compiles."""
RUN_THE_ANSWER = frozenset(
    [
        *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),  # With `eval`.
        *(
            "countdown",
            "puzzle24",
            "polynomial_multiplication",
        ),  # With SymPy's parser, which calls it.
        *("simple_integration", "intermediate_integration"),
        "composite",  # With the scorer of any dataset that it lists.
    ]
)

_SCRIPT = Path(__file__).with_name("reasoning_worker.py")
# Some questions follow the order of a set, and every process must make the same one from a seed.
_VARIABLES = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
_workers = Workers(_SCRIPT, variables=_VARIABLES)


class ReasoningGymEnvironment(Sandboxed):
    """One question of a reasoning-gym `dataset`, which the task's `seed` chooses.

    `options` are the dataset's own settings. The reply's last `<answer>` block, or else all that
    follows its think block, earns what the dataset's scorer gives it. Needs the `reasoning-gym`
    extra, or a `sandbox` whose image has that package.

    Many scorers give part marks, as for an answer that merely contains the right one, and
    `game_of_life_halting` can give 1 to any text. An answer earns 0 if its scorer raises or runs
    out of time. In a sandbox, an answer that is written to attack its scorer could forge its score.
    """

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        dataset: str | None = None,
        options: Mapping[str, Any] | None = None,
        instructions: str = "Put your final answer between <answer> and </answer>.",
        sandbox: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(dataset, str):
            raise InputError("ReasoningGymEnvironment needs a `dataset`, such as `chain_sum`.")
        if not isinstance(options or {}, Mapping) or {"seed", "size"} & set(options or ()):
            raise InputError(
                "`options` must be the dataset's settings, without `seed` and `size`, which `tasks` "
                f"decides. Found {options!r}."
            )
        if sandbox is None:
            _check_safe_on_host(dataset)
        super().__init__(task, sandbox=sandbox, **kwargs)
        self._instructions = instructions
        self._in_sandbox = sandbox is not None
        seed = int(self.task.get("seed", self.seed))
        self._request = {"dataset": dataset, "options": dict(options or {}), "seed": seed}

    @classmethod
    def start_host(cls, args: dict[str, Any]) -> None:
        if args.get("sandbox") is not None:
            super().start_host(args)
        if trial := trial_instance(cls, args):
            try:
                trial.reset()
            finally:
                trial.close()

    def _initial_observation(self) -> str:
        if self._in_sandbox:
            self._start_sandbox()
        return f"{self._ask()['question'].strip()}\n{self._instructions}".strip()

    def _step_impl(self, action: Any) -> EnvStepResult:
        said = split_thought(str(action))[1]
        answer = said.rpartition("<answer>")[2].partition("</answer>")[0].strip()
        try:
            return EnvStepResult(None, self._ask(answer=answer)["score"], True)
        except OutOfCpuTime:
            return EnvStepResult(None, 0.0, True)

    def _ask(self, **more: str) -> Any:
        request = self._request | more
        response = self._ask_sandbox(request) if self._in_sandbox else _workers.ask(request)
        if "error" in response:
            where = " in the sandbox's image" if self._in_sandbox else ""
            raise InputError(
                f"reasoning-gym's `{request['dataset']}` failed{where}: {response['error']}"
            )
        return response

    def _ask_sandbox(self, request: dict[str, Any]) -> Any:
        variables = [f"{name}={value}" for name, value in _VARIABLES.items()]
        command = shlex.join(["env", *variables, "python3", "-c", _SCRIPT.read_text()])
        ran = self._sandbox.run(command, f"{json.dumps(request)}\n".encode())
        try:
            response = json.loads(ran.text.strip().rpartition("\n")[2])
        except ValueError:
            response = None
        if isinstance(response, dict):
            return response
        # This container has made the question, so it is the answer that has ended the scorer.
        if "answer" in request and ran is not STOPPED:
            return {"score": 0.0}
        return {"error": show(ran, 1000)}


def _check_safe_on_host(dataset: str) -> None:
    cure = "Add `sandbox: {image: ...}` to `args`, with an image that has reasoning-gym"
    if dataset in RUN_THE_ANSWER:
        raise InputError(f"The scorer of `{dataset}` can run the model's answer as Python. {cure}.")
    try:
        version = importlib.metadata.version("reasoning-gym")
    except importlib.metadata.PackageNotFoundError as error:
        raise InputError(
            "reasoning-gym is not installed. Run: pip install 'tunix-platform[reasoning-gym]'"
        ) from error
    if version != CHECKED_VERSION:
        raise InputError(
            f"Some of reasoning-gym's scorers run the model's answer as Python, and which ones is "
            f"known only for version {CHECKED_VERSION}. This is {version}. {cure}, or install that."
        )
