"""The `devices` key."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt

from tunix_common.config.base import Section


class DeviceSplit(Section):
    """`devices` as a mapping: how many of this machine's chips or cards each side gets."""

    trainer: PositiveInt
    """The trainer's."""
    sampler: PositiveInt
    """The samplers', in all. `sampler.replicas` divide them evenly."""
    teacher: PositiveInt | None = None
    """The teachers', in all. `train.teacher_replicas` divide them evenly."""


def _word_or_split(value: Any) -> Any:
    if isinstance(value, dict):
        return DeviceSplit.model_validate(value)
    if not isinstance(value, DeviceSplit) and value not in ("auto", "shared"):
        hint = ""
        if str(value).lower() in ("cpu", "gpu", "cuda", "tpu"):
            hint = ". `auto` finds any accelerator, and the variable JAX_PLATFORMS=cpu hides it"
        raise ValueError(
            "expected `auto`, `shared`, or counts as in {trainer: 4, sampler: 4}, "
            f"found {value!r}{hint}"
        )
    return value


Devices = Annotated[Literal["auto", "shared"] | DeviceSplit, BeforeValidator(_word_or_split)]
