"""The `train.lora` section."""

import typing
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from tunix_common.config.base import Section

Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class LoraConfig(Section):
    """`train.lora`. If it is set, the model is frozen and only low-rank adapters are trained."""

    rank: PositiveInt = 16
    """The rank of the update to each matrix."""
    alpha: PositiveFloat = 32
    """The update is scaled by `alpha / rank`."""
    targets: list[Projection] = Field(default=list(typing.get_args(Projection)), min_length=1)
    """The matrices to adapt, in every layer."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
