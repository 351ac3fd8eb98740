"""The `environments` section: what is played, by which agent, on which tasks."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from tunix_common.config.base import (
    Addresses,
    Reference,
    Section,
    absolute_reference,
    matching,
    resolve,
)
from tunix_common.config.credentials import Credentials
from tunix_common.config.pipeline import ApiConfig, StopTexts
from tunix_common.config.tasks import TaskSource
from tunix_common.user_code.loading import map_references


def _with_absolute_references(args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
    def absolute(reference: str) -> str:
        source, _, name = reference.rpartition(":")
        return f"{resolve(source, info, reference)}:{name}" if source.endswith(".py") else reference

    return map_references(args, absolute)


Arguments = Annotated[dict[str, Any], AfterValidator(_with_absolute_references)]


class AgentConfig(Section):
    """An environment's `agent`: the class that a rollout worker builds for each episode."""

    cls: Reference = Field("tunix_common.agents:ModelAgent", alias="class")
    """The agent's class."""
    args: Arguments = Field(default_factory=dict)
    """Keyword arguments for it."""


class EnvironmentLimits(Section):
    """An environment's overrides of the `rollout` limits. `RunConfig.rollout_of` applies them."""

    max_turns: PositiveInt | None = None
    """For this environment, in place of the run's `rollout.max_turns`."""
    max_turn_tokens: PositiveInt | None = None
    """For this environment, in place of the run's `rollout.max_turn_tokens`."""
    episode_timeout: PositiveFloat | None = None
    """For this environment, in place of the run's `rollout.episode_timeout`."""
    stop: StopTexts | None = None
    """For this environment, in place of the run's `rollout.stop`."""


class RubricConfig(ApiConfig):
    """An environment's `judge` as a mapping: a model behind an API, and what it should look for."""

    rubric: Annotated[str, matching(r"(?s)\s*\S.*", "some words")]
    """What makes an episode good, in plain words."""
    task_columns: list[str] = Field(default_factory=list)
    """Columns of the task that it is shown too, such as a reference answer."""
    max_tokens: PositiveInt = 4096
    """The most tokens in its answer, reasoning included."""
    temperature: NonNegativeFloat | None = None
    """By default, the server's."""

    @property
    def sampling_keys(self) -> dict[str, Any]:
        return self.model_dump(include={"temperature"}, exclude_none=True)


def _function_or_rubric(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, dict):
        return RubricConfig.model_validate(value, context=info.context)
    return value if isinstance(value, RubricConfig | None) else absolute_reference(value, info)


class EnvironmentConfig(Section):
    """One item of `environments`: what is played, by which agent, and on which tasks.

    It is either a Python class that the platform hosts (`cls`), or remote servers (`address`).
    One that only has `demonstrations` needs neither.
    """

    name: Annotated[str, matching(r"[A-Za-z0-9][\w-]*", "one word of letters, digits, `_` and `-`")]
    """Its name in metrics and logs."""
    cls: Reference | None = Field(None, alias="class")
    """The Python class that the platform hosts."""
    address: Addresses | None = None
    """In place of `class`: servers that speak the environment contract."""
    credentials: Credentials = Credentials()
    """What the servers at `address` ask for. They are never sent the run's own credentials."""
    args: Arguments = Field(default_factory=dict)
    """Keyword arguments for the class. Under `reward_fn`, `tools` and `tool_map`, a `file.py:name`
    stands for what it names."""
    task_style: Literal["plain", "tunix", "tunix_dist"] = "plain"
    """For [classes written for Tunix](environments.md#coming-from-tunix): `tunix` hands over each of a
    task's values as a NumPy array of length 1, and `tunix_dist` as an argument of its own."""
    isolation: Literal["thread", "process"] = "thread"
    """`process` plays each episode in a new process, which is killed with its children at the end."""
    agent: AgentConfig = AgentConfig.model_validate({})
    tasks: TaskSource | None = None
    """The training tasks. An environment that only has `eval_tasks` is only scored."""
    demonstrations: TaskSource | None = None
    """For `algorithm: sft`: [conversations to learn from](warm-start.md), in any form of `tasks`."""
    eval_tasks: TaskSource | None = None
    """Held-out tasks, scored before and after training."""
    judge: Annotated[str | RubricConfig | None, BeforeValidator(_function_or_rubric)] = None
    """[Scores a group's episodes together](judges.md), and adds to their rewards: a function, as in
    `judge.py:rank`, or a model behind an OpenAI-compatible API, with the keys below."""
    draw: Literal["evenly", "by_success"] = "evenly"
    """`by_success` [plays a task less often](tasks.md#drawing-by-success) if its rewards are equal."""
    weight: PositiveFloat = 1
    """Its share of the groups, relative to the other environments."""
    rollout: EnvironmentLimits = EnvironmentLimits()
    replicas: PositiveInt = 1
    """How many hosts to start for it."""
    max_episodes: PositiveInt | None = None
    """How many episodes one host plays at once. By default 2048, or 32 with `isolation: process` or
    for a [program](programs.md) that has a `command` or a `sandbox`."""

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _has_teacher: bool = PrivateAttr(default=False)

    def model_post_init(self, context: Any) -> None:
        if context:
            self._folder = Path(context["folder"]).resolve()

    @property
    def folder(self) -> Path:
        """The run file's, in which a program starts."""
        return self._folder

    @property
    def needs_reward(self) -> bool:
        """Whether its own reward is all that there is to learn from."""
        return not (self.judge or self._has_teacher)

    @property
    def is_played(self) -> bool:
        """False for one that only has demonstrations."""
        return bool(self.cls or self.address)

    @property
    def capacity(self) -> int:
        """`max_episodes`, with its default filled in."""
        is_program = str(self.cls).endswith("ProgramEnvironment")
        starts_processes = is_program and self.args.keys() & {"command", "sandbox"}
        return self.max_episodes or (
            32 if self.isolation == "process" or starts_processes else 2048
        )

    @model_validator(mode="after")
    def _hosted_or_remote(self) -> Self:
        if not (self.tasks or self.demonstrations or self.eval_tasks):
            raise ValueError("give `tasks`, or `demonstrations` for `algorithm: sft`")
        needs_server = self.tasks or self.eval_tasks or self.args
        if (self.cls and self.address) or (needs_server and not self.is_played):
            raise ValueError("give either `class` or `address`")
        if self.address and self.args:
            raise ValueError("`args` are for a `class`; a server at an `address` is not sent them")
        if self.address and self.isolation == "process":
            raise ValueError(
                "`isolation` is for a `class`; a server at an `address` sees to its own"
            )
        if self.cls and self.credentials != Credentials():
            raise ValueError(
                "`credentials` are for an `address`; a `class` uses those of `network`"
            )
        return self
