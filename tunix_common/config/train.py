"""The `train` section."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from tunix_common.algorithms.registry import ALGORITHMS
from tunix_common.config.base import HUB_NAME, Location, Reference, Section, resolve
from tunix_common.config.lora import LoraConfig


def _or(*names: str) -> WrapValidator:
    """Lets the name of a built-in function stand in place of a reference."""

    def validate(value: Any, as_reference: Callable[[Any], str]) -> str:
        if value in names:
            return str(value)
        if isinstance(value, str) and ":" in value:
            return as_reference(value)
        choices = ", ".join(f"`{name}`" for name in names)
        raise ValueError(f"expected {choices} or `file.py:function`, found `{value}`")

    return WrapValidator(validate)


def _as_flag(text: str) -> str:
    if not re.fullmatch(r"--\w+(=\S*)?", text):
        raise ValueError(f"expected one flag with no spaces, as in `--name=value`, found `{text}`")
    return text


def _folder_or_name(teacher: Any, info: ValidationInfo) -> Any:
    """The folder need not exist: a run is replayed and exported without its teacher."""
    if not isinstance(teacher, str):
        return teacher
    folder = resolve(teacher, info)
    is_name = re.fullmatch(f"{HUB_NAME}(@[0-9a-f]{{40}})?", teacher) and not folder.is_dir()
    return teacher if is_name else str(folder)


class MeshConfig(Section):
    """How the trainer's devices divide the work."""

    data: PositiveInt | None = None
    """Copies of the weights, each with rows of its own. By default, what the other axes leave."""
    fsdp: PositiveInt | None = None
    """Devices that share one copy, each with rows of its own. By default, as many as possible."""
    tensor: PositiveInt = 1
    """Devices that compute one row together. It must divide the model's key-value heads."""


class TrainConfig(Section):
    """The algorithm, the optimizer, when the run ends, and its checkpoints."""

    algorithm: Literal[*ALGORITHMS] = "grpo"  # type: ignore[valid-type]
    """Sets the defaults of the keys from `advantage` to `clip_high`. Those shown are GRPO's."""
    advantage: Annotated[Reference, _or("standardized", "centered", "leave_one_out")] = (
        "standardized"
    )
    """How rewards become advantages: `standardized`, `centered`, `leave_one_out` or a function."""
    aggregation: Annotated[Reference, _or("episode", "token", "episode_sum")] = "episode"
    """How token losses add up: `episode`, `token`, `episode_sum` or a function."""
    filter: Annotated[Reference, _or("keep_all", "keep_unequal")] = "keep_all"
    """Which groups are trained, and not replaced: `keep_all`, `keep_unequal` or a function."""
    ratio: Literal["token", "episode"] = "token"
    """Whether each token has its own probability ratio, or the geometric mean of its episode's."""
    loss: Annotated[Reference, _or("clip", "truncate", "dppo")] = "clip"
    """How the ratio enters the loss: `clip`, `truncate`, `dppo` or a function. With a
    `pipeline.max_staleness` above 1, choose `truncate`."""
    clip: PositiveFloat = 0.2
    """How far the ratio may fall below 1. With `dppo`, how far the probability may fall."""
    clip_high: PositiveFloat = 0.2
    """How far it may rise. If only `clip` is set, the same."""
    filter_patience: PositiveInt | None = None
    """Stop once so many groups in a row are filtered. By default 16 steps' worth, and at least 64."""
    kl: NonNegativeFloat = 0
    """The weight of a KL term that holds the policy near the starting model."""
    teacher: Annotated[str | None, BeforeValidator(_folder_or_name)] = None
    """For `distill`: [the model to learn from](distillation.md), as a name on the Hub or a folder."""
    teacher_replicas: PositiveInt = 1
    """How many teachers to start."""
    reward_weight: NonNegativeFloat = 0
    """For `distill`: how much of the rewards' advantage is added to the teacher's."""
    lora: LoraConfig | None = None
    """Train a low-rank adapter, and leave the model's own weights as they are."""
    learning_rate: NonNegativeFloat = 1e-6
    """Adam's learning rate, at its peak."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises in a line to `learning_rate`."""
    schedule: Annotated[Reference, _or("constant", "linear", "cosine")] = "constant"
    """How it decays after that: `constant`, `linear`, `cosine` or a function."""
    decay_steps: PositiveInt | None = None
    """How many steps the decay takes. By default, the rest of `steps`."""
    min_learning_rate: NonNegativeFloat = 0
    """Where the decay ends."""
    max_grad_norm: PositiveFloat | None = None
    """Scale a step's gradient down to this norm, if it is larger."""
    steps: NonNegativeInt | None = None
    """End after this many steps."""
    epochs: PositiveInt | None = None
    """End after this many passes over the tasks."""
    checkpoint_every: PositiveInt = 50
    """Steps between checkpoints. The last step always has one."""
    checkpoint_seconds: PositiveFloat | None = 600
    """Also write one when this many seconds have passed since the last."""
    keep_checkpoints: PositiveInt | None = 2
    """How many of the latest to keep. With null, all."""
    checkpoint_dir: Location | None = None
    """Where the trainer keeps them: a folder or `gs://`. By default, `RUN_DIR/checkpoints`."""
    buckets: list[PositiveInt] | None = Field(None, min_length=1)
    """The row lengths to compile for. By default, `max_episode_tokens`, a half and a quarter, and
    also an eighth on a mesh that trains eight rows or more at once."""
    mesh: MeshConfig = MeshConfig()
    remat: bool | None = None
    """True saves memory by computing each layer again in the backward pass, and false does not. By
    default a TPU or a GPU keeps the activations that it has room for, and a CPU all."""
    libtpu_flags: list[Annotated[str, AfterValidator(_as_flag)]] = Field(default_factory=list)
    """Flags for the trainer's TPU compiler, as `--name=value`. See [TPUs](tpu.md#compiler-flags)."""
    hosts: PositiveInt = 1
    """How many processes make up the trainer: one for each VM of its TPU slice."""

    @model_validator(mode="before")
    @classmethod
    def _with_the_algorithms_defaults(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        name = str(keys.get("algorithm", "grpo"))
        return ALGORITHMS[name].with_defaults(name, keys) if name in ALGORITHMS else keys

    @model_validator(mode="after")
    def _decays(self) -> Self:
        if self.schedule == "constant":
            return self
        if self.steps is None and self.decay_steps is None:
            raise ValueError("a `schedule` needs `steps` or `decay_steps`, to know when it ends")
        if self.min_learning_rate > self.learning_rate:
            raise ValueError("`min_learning_rate` cannot exceed `learning_rate`")
        # Written down, so that a resumed run knows that raising `steps` has changed its rates.
        rest = max((self.steps or 0) - self.warmup_steps, 1)
        object.__setattr__(self, "decay_steps", self.decay_steps or rest)
        return self

    @model_validator(mode="after")
    def _has_a_teacher_to_distill(self) -> Self:
        if self.algorithm == "distill" and not self.teacher:
            raise ValueError("`algorithm: distill` needs a `teacher`: a model's name or its folder")
        if self.algorithm != "distill" and (self.teacher or self.reward_weight):
            key = "teacher" if self.teacher else "reward_weight"
            raise ValueError(f"`{key}` is for `algorithm: distill`, and not `{self.algorithm}`")
        return self

    @model_validator(mode="after")
    def _ends(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("set `steps` or `epochs`, so that the run ends")
        return self
