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
    expert: PositiveInt = 1
    """Like `fsdp`, but each keeps some of a layer's experts, and tokens travel to them. It must
    divide the model's experts."""
    context: PositiveInt = 1
    """Devices that each have a part of a row's tokens. With `tensor`, it must divide the model's
    heads. Row lengths are rounded up to a multiple of both."""


class LengthPenaltyConfig(Section):
    """`train.length_penalty`: it grows in a line with the tokens that an episode's replies have."""

    start: NonNegativeInt = 0
    """So many sampled tokens are free."""
    end: PositiveInt
    """From so many on, the penalty is `size`."""
    size: PositiveFloat = 1
    """The most that is taken off a reward."""

    @model_validator(mode="after")
    def _grows(self) -> Self:
        if self.start >= self.end:
            raise ValueError(f"`start` ({self.start}) must be below `end` ({self.end})")
        return self


_Share = Annotated[float, Field(ge=0, le=1)]
_Beta = Annotated[float, Field(ge=0, lt=1)]
_CRITIC_KEYS = (
    *("gamma", "gae_lambda", "value_clip"),
    *("critic_learning_rate", "critic_warmup_steps", "critic_lora"),
)


class TrainConfig(Section):
    """The algorithm, the optimizer, when the run ends, and its checkpoints."""

    algorithm: Literal[*ALGORITHMS] = "grpo"  # type: ignore[valid-type]
    """Sets the defaults of the keys from `advantage` to `dual_clip`. Those shown are GRPO's."""
    advantage: Annotated[Reference, _or("standardized", "centered", "leave_one_out", "raw")] = (
        "standardized"
    )
    """How rewards become advantages: `standardized`, `centered`, `leave_one_out`, `raw` or a
    function."""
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
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """With `loss: clip`, the ratio above which a negative advantage has no gradient."""
    filter_patience: PositiveInt | None = None
    """Stop once so many groups in a row are filtered. By default 16 steps' worth, and at least 64."""
    kl: NonNegativeFloat = 0
    """The weight of a KL term that holds the policy near the starting model."""
    entropy_bonus: NonNegativeFloat = 0
    """The weight of the policy's entropy, which is taken off each token's loss."""
    length_penalty: LengthPenaltyConfig | None = None
    """Lowers the rewards of long episodes before they become advantages."""
    mask_cut_off: bool = False
    """Leave out of the loss each episode that reached a token limit. It stays in the baseline."""
    keep_widest: Annotated[float, Field(gt=0, le=1)] = 1
    """Train only this share of a step's groups: those whose rewards have the widest spread."""
    gamma: _Share = 1
    """For `ppo`: the discount from one sampled token to the next."""
    gae_lambda: _Share = 1
    """For `ppo`: GAE's lambda. With 1, a token's advantage is its return less its value."""
    value_clip: PositiveFloat | None = None
    """For `ppo`: a value that the last update moved this far toward its return has no gradient."""
    critic_learning_rate: NonNegativeFloat | None = None
    """For `ppo`: it follows no schedule. By default, ten times `learning_rate`."""
    critic_warmup_steps: NonNegativeInt = 0
    """For `ppo`: the first so many steps train only the critic."""
    teacher: Annotated[str | None, BeforeValidator(_folder_or_name)] = None
    """For `distill`: [the model to learn from](algorithms.md#distillation), as a name or a folder."""
    teacher_replicas: PositiveInt = 1
    """How many teachers to start."""
    reward_weight: NonNegativeFloat = 0
    """For `distill`: how much of the rewards' advantage is added to the teacher's."""
    router_replay: bool = True
    """In a mixture of experts, train each token with the experts that the sampler used for it."""
    lora: LoraConfig | None = None
    """Train a low-rank adapter, and leave the model's own weights as they are."""
    critic_lora: LoraConfig | None = None
    """For `ppo`: make the critic an adapter. By default it is as `lora` says."""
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
    adam_betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """How slowly Adam's two moments forget."""
    weight_decay: NonNegativeFloat = 0
    """As in AdamW: a step shrinks each trained weight by this times the learning rate."""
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
    keep_best: bool = True
    """Also write one for each evaluation of `eval.every`, and keep the one that scored best."""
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
        rest = max((self.steps or 0) - self.critic_warmup_steps - self.warmup_steps, 1)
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
    def _has_what_the_keys_set(self) -> Self:
        for key in () if self.has_critic else _CRITIC_KEYS:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(
                    f"`{key}` needs a critic, and `{self.algorithm}` has none. Write `algorithm: ppo`"
                )
        return self

    @property
    def has_critic(self) -> bool:
        return ALGORITHMS[self.algorithm].has_critic

    @property
    def critic_adapter(self) -> LoraConfig | None:
        """None if all of the critic's weights are trained, or if there is no critic."""
        return (self.critic_lora or self.lora) if self.has_critic else None

    @model_validator(mode="after")
    def _ends(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("set `steps` or `epochs`, so that the run ends")
        return self
