"""Refuses a run that cannot work before any service starts, and downloads its model."""

import asyncio
import contextlib
import inspect
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tunix_broker.tasks import Tasks
from tunix_broker.tasks.inputs import open_source
from tunix_common.agents import ModelAgent, ToolAgent
from tunix_common.agents.messages import PROMPT_COLUMNS, prompt_column
from tunix_common.agents.parsers import DEFAULT_FORMAT, format_in
from tunix_common.agents.tool import settle_format
from tunix_common.algorithms.configured import ConfiguredFunction
from tunix_common.algorithms.registry import algorithm_of
from tunix_common.config import EnvironmentConfig, RunConfig
from tunix_common.config.environments import RubricConfig
from tunix_common.config.pipeline import ApiConfig, Sampling
from tunix_common.environments import TaskEnvironment, ToolEnvironment
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder, origin_of, read_chat_templates, weight_files
from tunix_common.models.teacher import about_the_teacher, check_teacher, teacher_folder
from tunix_common.protos.environment_pb2 import Outcome
from tunix_common.terminal import printable
from tunix_common.user_code.loading import load_object
from tunix_console.local.demonstrations import check_demonstrations
from tunix_console.local.run_folder import has_started_with
from tunix_environment.loading import load_environment
from tunix_rollout.agent_adapter import AgentAdapter, load_agent
from tunix_rollout.scoring.judges import FunctionJudge
from tunix_sampler.engines.registry import check_installed


def preflight(config: RunConfig, say: Callable[[str], None]) -> dict[str, str]:
    """Checks the run's code, tasks and model, and raises InputError at the first problem.

    Returns a digest of each source of tasks, by which a resumed run notices that they have changed.
    """
    check_algorithm(config)
    digests, shown = {}, {}
    for environment in config.environments:
        check_code(environment)
        for key in config.sources_of(environment):
            tasks, label = open_source(config, environment, key), f"the {key} of {environment.name}"
            digests[label] = tasks.digest
            notes = check_prompt(environment, key, tasks[0])
            _check_judged_columns(environment, key, tasks[0])
            say(f"{environment.name}: {_describe(tasks, key, notes)}")
            if key == "demonstrations" and not has_started_with(config, label, tasks.digest):
                shown[environment.name] = tasks
        warn_of_unplayed_tasks(config, environment, say)
    _check_scorers(config, say)
    if api := config.eval.api:
        say(f"Model: {api.model} at {api.url}")
        asyncio.run(_check_api(api, config.eval_sampling))
        return digests
    folder = model_folder(config.model)
    read_model_config(folder)
    check_text_files(config, folder, say)
    for name, demonstrations in shown.items():
        check_demonstrations(config, config.environment(name), demonstrations, say)
    if config.needs_sampler:
        check_installed(config)
    origin = origin_of(folder)
    say(f"Model: {config.model}" + (f", copied from {origin} when its run began" if origin else ""))
    check_weights(model_folder(config.model, weights=True))
    return digests


def _check_scorers(config: RunConfig, say: Callable[[str], None]) -> None:
    for environment in config.environments:
        check_judge(config, environment)
        if isinstance(rubric := environment.judge, RubricConfig):
            say(f"{environment.name}: judged by {rubric.model} at {rubric.url}")
            sampling = Sampling(1.0 if rubric.temperature is None else rubric.temperature)
            asyncio.run(_check_api(rubric, sampling, f"environments.{environment.name}.judge"))
    if config.teacher:
        check_teacher(config)
        say(f"Teacher: {config.teacher}")
        folder = teacher_folder(config, weights=True)
        with about_the_teacher():
            check_weights(folder)


def _check_judged_columns(environment: EnvironmentConfig, key: str, task: str) -> None:
    if key != "demonstrations" and isinstance(environment.judge, RubricConfig):
        columns = json.loads(task)
        if absent := [name for name in environment.judge.task_columns if name not in columns]:
            raise InputError(
                f"environments.{environment.name}.judge.task_columns: the first of the {key} has no "
                f"`{absent[0]}`, but {printable(', '.join(columns))}."
            )


def check_judge(config: RunConfig, environment: EnvironmentConfig) -> None:
    if isinstance(environment.judge, str):
        FunctionJudge(config, environment)


async def _check_api(api: ApiConfig, sampling: Sampling, section: str = "eval.api") -> None:
    from tunix_rollout.clients.api import ApiClient

    async with ApiClient(api, section=section) as client:
        await client.check(sampling)


def warn_of_unplayed_tasks(
    config: RunConfig, environment: EnvironmentConfig, say: Callable[[str], None]
) -> None:
    if config.is_supervised and environment.tasks and config.train.steps != 0:
        say(
            f"warning: the `tasks` of {environment.name} are not played, since `algorithm: sft` "
            "learns only from demonstrations. For RL, name this run's folder as a later run's `model`."
        )


def check_algorithm(config: RunConfig) -> None:
    algorithm = algorithm_of(config.train)
    algorithm.check()
    algorithm.check_group_size(config.rollout.group_size)
    ConfiguredFunction(config.train, "schedule").load()


def check_text_files(config: RunConfig, folder: Path, say: Callable[[str], None]) -> None:
    """Checks the model's tokenizer and chat template, and that the agents suit that template."""
    _check_tokenizer(folder)
    _check_call_formats(config, format_in(read_chat_templates(folder)[1]), say)


def _describe(tasks: Tasks, key: str, notes: list[str]) -> str:
    if key == "demonstrations":
        counted = f"{len(tasks):,} demonstration{'s' if len(tasks) > 1 else ''}"
        return f"{counted} ({'; '.join(tasks.notes)})" if tasks.notes else counted
    columns = list(json.loads(tasks[0]))
    if len(columns) > 8:
        columns = [*columns[:8], "..."]
    names = ", ".join(columns)
    kind = "tasks" if len(tasks) > 1 else "task"
    if key == "eval_tasks":
        kind = f"held-out {kind}"
    return printable(f"{len(tasks):,} {kind} ({'; '.join([names, *tasks.notes, *notes])})")


@contextlib.contextmanager
def _under(key: str) -> Iterator[None]:
    """Prefixes an InputError from the block with the run-file key that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from error


def check_code(environment: EnvironmentConfig) -> None:
    key = f"environments.{environment.name}"
    if environment.cls:
        with _under(key):
            cls = load_environment(environment).cls
            named = {"group_id": 0, "pair_index": 0, **environment.args}
            try:
                inspect.signature(cls).bind({}, **named)
            except TypeError as error:
                call = ", ".join(["task", *(f"{name}=..." for name in named)])
                raise InputError(f"{cls.__name__}({call}) cannot be called: {error}.") from error
    with _under(f"{key}.agent"):
        if not inspect.isclass(load_object(environment.agent.cls)):
            raise InputError(f"{environment.agent.cls} is not a class.")
        load_agent(environment)
        if environment.cls and load_object(environment.agent.cls) is ModelAgent:
            _check_takes_text(load_object(environment.cls))


def _check_takes_text(cls: type) -> None:
    """Refuses a ToolEnvironment subclass that is paired with an agent whose actions are text.

    It would take the first reply as the final answer, so its tools would silently go unused.
    """
    if cls is ToolEnvironment or not issubclass(cls, ToolEnvironment):
        return
    if all(getattr(cls, name) is getattr(ToolEnvironment, name) for name in ("step", "_step_impl")):
        raise InputError(
            f"{cls.__name__} is a ToolEnvironment, whose tools this agent would never call. "
            'Write `agent: {class: "tunix_common.agents:ToolAgent"}`.'
        )


def check_prompt(environment: EnvironmentConfig, key: str, task: str, number: int = 1) -> list[str]:
    """A built-in environment shows the agent its task, so a misnamed column can be caught here.

    Returns notes on how the task is read, where the user may have meant something else.
    """
    if key == "demonstrations" or not environment.cls:
        return []
    if load_object(environment.cls) not in (TaskEnvironment, ToolEnvironment):
        return []
    make_agent = load_agent(environment)
    try:
        agent = AgentAdapter(environment, make_agent, task, Outcome(json=task), False)
    except Exception as error:
        raise InputError(
            f"{getattr(environment, key)}: the agent cannot read task {number}: "
            f"{str(error).rstrip('.')}. To rename a column, write "
            f"`{key}: {{file: ..., rename: {{old: new}}}}`."
        ) from error
    columns = json.loads(task)
    shown = prompt_column(columns)
    unused = [name for name in PROMPT_COLUMNS if name in columns and name != shown]
    notes = [f"the model is shown `{shown}`, and not `{name}`" for name in unused if shown]
    if agent.prefill:
        notes.append("the prompt ends with an assistant's message, which the model continues")
    return notes


def _check_call_formats(
    config: RunConfig, in_template: str | None, say: Callable[[str], None]
) -> None:
    for environment in config.environments:
        if isinstance(agent := load_agent(environment)(), ToolAgent):
            with _under(f"environments.{environment.name}.agent"):
                name = settle_format(agent, in_template)
            if in_template not in (None, DEFAULT_FORMAT, name):
                say(
                    f"warning: {environment.name} reads tool calls as `{name}`, but the model's chat "
                    f"template writes `{in_template}`. Leave `tool_parser_name` out to follow it."
                )


def _check_tokenizer(folder: Path) -> None:
    if not (folder / "tokenizer.json").is_file():
        raise InputError(
            f"model: {folder} has no tokenizer.json. Save its tokenizer there with transformers."
        )


def check_weights(folder: Path) -> None:
    for path in weight_files(folder):
        if not path.is_file():
            raise InputError(f"model: {folder} has no {path.name}. Weights must be safetensors.")
        try:
            safe_open(path, "numpy")
        except (OSError, SafetensorError) as error:
            raise InputError(f"model: {path} is damaged ({error}). Fetch it again.") from error
