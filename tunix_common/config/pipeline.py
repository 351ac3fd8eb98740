"""The sections that say how episodes are collected: `rollout`, `pipeline` and `eval`."""

import urllib.parse
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from tunix_common.config.base import LocalPath, Section

StopTexts = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda texts: [texts] if isinstance(texts, str) else texts),
]


@dataclass(frozen=True)
class Sampling:
    """How an episode's tokens are drawn. Only an evaluation's has a `top_p` or a `top_k`."""

    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""


class RolloutConfig(Section):
    """The `rollout` section: how episodes are sampled, and their limits.

    An environment can override some limits, so read those through `RunConfig.rollout_of`.
    """

    group_size: PositiveInt = 8
    """Episodes played on each task."""
    max_turns: PositiveInt = 8
    """The most replies in an episode."""
    max_turn_tokens: PositiveInt = 256
    """The most tokens in a reply."""
    max_episode_tokens: int = Field(default=1024, ge=16)
    """The most tokens in a segment, prompts included. An episode that reaches it is `truncated`."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature in training. The trainer applies it too."""
    stop: StopTexts = Field(default_factory=list)
    """Texts at which a reply ends, such as `</answer>`. The text stays in the reply, and is trained."""
    episode_timeout: PositiveFloat = 600
    """Seconds that an attempt may take. Waiting for a replica does not count."""
    retries: NonNegativeInt = 2
    """Further attempts at an episode that ends in `error` or `timeout`, if they could help."""
    template_args: dict[str, Any] = Field(default_factory=dict)
    """Options for the model's chat template, such as `enable_thinking`."""
    rerender: bool = False
    """Renders each prompt anew, as an inference server would, in place of extending the sampled
    tokens. The chat template may then [drop earlier reasoning](programs.md#reasoning)."""
    replicas: PositiveInt = 1
    """How many rollout workers to start."""
    max_episodes: PositiveInt = 4096
    """How many episodes one worker runs at once."""

    @model_validator(mode="before")
    @classmethod
    def _full_distribution(cls, keys: Any) -> Any:
        for key in ("top_p", "top_k"):
            if isinstance(keys, dict) and key in keys:
                raise ValueError(
                    f"`{key}` is not supported: it samples from another distribution than the one "
                    "that is trained, which biases the gradient. Lower `temperature` instead, "
                    f"or for evaluations set `eval.{key}`"
                )
        return keys


class PipelineConfig(Section):
    """The `pipeline` section: the size of a step, and how far sampling may run ahead of training."""

    groups_per_step: PositiveInt = 4
    """Groups in each optimizer step."""
    max_staleness: NonNegativeInt = 1
    """How many versions behind a trained token may be. 0 is synchronous training."""
    depth: NonNegativeInt | Literal["auto"] = "auto"
    """How many steps' groups are started ahead, at most `max_staleness`."""
    stragglers: Literal["wait", "allow"] = "wait"
    """`wait` holds a step for a group that is due. `allow` trains it when it ends, however stale."""
    lease_timeout: PositiveFloat = 30
    """Seconds of silence after which a rollout worker's groups go to another."""

    @model_validator(mode="after")
    def _depth_within_bound(self) -> Self:
        if self.depth != "auto" and self.depth > self.max_staleness:
            raise ValueError(
                f"`depth` ({self.depth}) cannot exceed `max_staleness` ({self.max_staleness})"
            )
        return self


class ApiConfig(Section):
    """A model behind an OpenAI-compatible API: `eval.api`, or a judge."""

    url: str
    """Its base URL, to which `/chat/completions` is added."""
    model: str = Field(min_length=1)
    """The model's name there."""
    key_file: LocalPath | None = None
    """A file whose first line is the key. By default the key is `OPENAI_API_KEY`, if that is set."""
    max_calls: PositiveInt = 8
    """How many calls are open at once."""
    timeout: PositiveFloat = 300
    """Seconds that one attempt at a call may take."""
    retries: NonNegativeInt = 6
    """Further attempts at a call that gets no answer, a 408, a 429 or a 5xx."""

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str) -> str:
        parts = urllib.parse.urlsplit(url)
        if "@" in parts.netloc or parts.query:
            raise ValueError("the URL is stored with the run, so it takes no login and no query")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(f"expected a URL such as http://127.0.0.1:8000/v1, found `{url}`")
        return url.rstrip("/").removesuffix("/chat/completions")


class EvalConfig(Section):
    """The `eval` section: when and how the environments' `eval_tasks` are played."""

    every: PositiveInt | None = None
    """Also evaluate every so many steps, while training goes on."""
    samples: PositiveInt = 1
    """Episodes played on each task: the k of pass@k."""
    pass_reward: float = 1.0
    """The lowest reward with which an episode passes, for pass@k."""
    pass_part: str | None = Field(default=None, min_length=1)
    """The name of the reward part that must reach `pass_reward`, in place of the whole reward."""
    temperature: NonNegativeFloat | None = None
    """0 takes the likeliest token. By default, `rollout.temperature`."""
    top_k: int | None = Field(default=None, gt=0, lt=2**31)
    """Samples from only so many of the likeliest tokens."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Samples from the likeliest tokens that hold this share of the probability, after `top_k`."""
    max_episodes: PositiveInt = 128
    """How many evaluation episodes run at once."""
    api: ApiConfig | None = None
    """For `tunixctl eval` alone: scores [a model behind an API](tasks.md#a-baseline-behind-an-api),
    in place of `model`."""
