"""The `environments` section: what is played, by which agent, on which tasks."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from tunix_common.config.base import Addresses, Reference, Section, resolve
from tunix_common.config.credentials import Credentials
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


class EnvironmentConfig(Section):
    """One item of `environments`: what is played, by which agent, and on which tasks.

    It is either a Python class that the platform hosts (`cls`), or remote servers (`address`).
    """

    name: str = Field(pattern=r"^[A-Za-z0-9][\w-]*$")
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
    tasks: TaskSource
    """The training tasks."""
    eval_tasks: TaskSource | None = None
    """Held-out tasks, scored before and after training."""
    weight: PositiveFloat = 1
    """Its share of the groups, relative to the other environments."""
    rollout: EnvironmentLimits = EnvironmentLimits()
    replicas: PositiveInt = 1
    """How many hosts to start for it."""
    max_episodes: PositiveInt | None = None
    """How many episodes one host plays at once. By default 2048, or 32 with `isolation: process` or
    for a [program](programs.md) that has a `command` or a `sandbox`."""

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    def model_post_init(self, context: Any) -> None:
        if context:
            self._folder = Path(context["folder"]).resolve()

    @property
    def folder(self) -> Path:
        """The run file's, in which a program starts."""
        return self._folder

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
        if (self.cls is None) == (self.address is None):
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
