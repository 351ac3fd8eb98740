"""The `sampler` section."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from tunix_common.config.base import Section, resolve


def _program(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str | Path):
        return value
    # A virtual environment's `python` is a symlink. Resolving it would give the base interpreter,
    # without the environment's packages.
    return resolve(Path(value).parent, info, value) / Path(value).name


Program = Annotated[Path, BeforeValidator(_program)]


class SamplerConfig(Section):
    """The `sampler` section: the inference engine, its capacity, and how it gets weights."""

    engine: Literal["jax", "vllm", "sglang"] = "jax"
    """The inference engine."""
    python: Program | None = None
    """The Python with which `tunixctl train` starts samplers. By default, its own."""
    options: dict[str, Any] = Field(default_factory=dict)
    """More arguments for vLLM's `AsyncEngineArgs`, or for SGLang-Jax's `ServerArgs`."""
    replicas: PositiveInt = 1
    """How many samplers to start."""
    max_sequences: PositiveInt = 64
    """How many replies one sampler generates at once."""
    tensor_parallel: PositiveInt | None = None
    """How many devices one sampler splits the model over. By default, as many as divide it.

    vLLM and SGLang-Jax take one under `tunixctl serve`, and all of the pod's under `tunixctl manifests`.
    """
    cache_tokens: PositiveInt | None = None
    """The size of the embedded engine's KV cache. By default, 16 times `max_episode_tokens`.

    `tunixctl train` takes less if [the device's memory](one-machine.md#memory) requires it.
    """
    saved_states: PositiveInt | None = None
    """How many states of linear attention the embedded engine keeps for episodes between two turns.
    By default, `max_sequences`."""
    differences: Literal["auto", "always", "never"] = "auto"
    """Whether a version travels as a difference. `auto` means in bfloat16, if few weights changed."""
    join_tolerance: PositiveFloat | None = None
    """A new sampler's largest mean logprob gap from the trainer. By default 0.02; 0.2 in bfloat16."""

    @model_validator(mode="after")
    def _options_have_a_taker(self) -> Self:
        if self.options and self.engine == "jax":
            raise ValueError("the `jax` engine takes no `options`")
        return self
