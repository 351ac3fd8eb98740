"""What an agent records of its episode, and what users' code can learn of the model's replies."""

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Action:
    """What `update_from_model` returns: the agent's reading of one reply."""

    action: Any = None
    """What the environment is given."""


@dataclass
class Step:
    """One turn, as the agent saw it: the reply, the action, and the environment's answer."""

    chat_completions: list[dict[str, Any]] = field(default_factory=list)
    thought: str = ""
    action: Any = None
    observation: Any = None
    model_response: str = ""
    info: dict[str, Any] = field(default_factory=dict)
    reward: float = 0.0
    done: bool = False


@dataclass
class Trajectory:
    """The agent's own notes on its episode. Training reads none of it but `counts`."""

    task: Any = None
    steps: list[Step] = field(default_factory=list)
    reward: float = 0.0
    status: str | None = None
    counts: Counter[str] = field(default_factory=Counter)
    """How often each event happened, such as a malformed call. They are logged with the episode."""


@dataclass(frozen=True)
class ReplyInfo:
    """What the text of a reply does not tell."""

    tokens: int
    """How many tokens the model sampled, its stop token included."""
    cut_off: bool
    """Whether it reached a token limit before the model had ended it."""


LAST_REPLY: ContextVar[ReplyInfo | None] = ContextVar("last_reply", default=None)


def last_reply() -> ReplyInfo | None:
    """The length of the model's latest reply in this episode, and whether it was cut off.

    Call it from an agent, an environment, a tool or a reward function. It returns None before the
    first reply, and outside an episode.

    It also returns None in a thread that your own code has started. `tunixctl play` has no
    tokenizer, and counts a token for each character and one for the end.
    """
    return LAST_REPLY.get()
