"""How the experts that a token passed through are stored, from the sampler to the trainer.

Rounding, or a few steps of training, can make the trainer's routers choose other experts than the
sampler's did. With router replay the sampler records its choices, and the trainer follows them.

A token's *route* has each routed layer's experts in rising order, in one byte each, or in two for a
model with more than 256. A route that is not known has all bits set.
"""

from typing import Any, NamedTuple

import numpy as np

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig

UNKNOWN = 0xFF
"""Every byte of a route that is not known."""


class RouteFormat(NamedTuple):
    """The shape and type of one model's routes."""

    layers: int
    per_token: int
    experts: int

    @classmethod
    def of(cls, model: ModelConfig) -> "RouteFormat | None":
        """None for a model without experts."""
        experts = model.experts
        return cls(len(experts.layers), experts.per_token, experts.count) if experts else None

    @property
    def dtype(self) -> np.dtype:
        # A layer's experts differ, so two or more can never all be 255.
        return np.dtype("u1" if self.experts <= 255 + (self.per_token > 1) else "<u2")

    @property
    def token_bytes(self) -> int:
        return self.layers * self.per_token * self.dtype.itemsize

    def pack(self, routes: np.ndarray) -> bytes:
        """From [tokens, layers, per_token], in which -1 is not known."""
        return np.sort(routes, axis=-1).astype(self.dtype).tobytes()

    def unpack(self, packed: bytes) -> np.ndarray:
        """Returns [tokens, layers, per_token], still in the stored type."""
        return np.frombuffer(packed, self.dtype).reshape(-1, self.layers, self.per_token)

    def signed(self, stored: Any) -> Any:
        """As int32, with -1 for a layer whose experts are not known. It takes JAX's arrays too."""
        is_blank = (stored == np.iinfo(self.dtype).max).all(-1, keepdims=True)
        wide = stored.astype(np.int32)
        is_known = ~is_blank & (wide < self.experts).all(-1, keepdims=True)
        return (wide + 1) * is_known - 1


def replayed_routes(config: RunConfig, model: ModelConfig) -> RouteFormat | None:
    """None unless this run's sampler records routes for its trainer."""
    return RouteFormat.of(model) if config.train.router_replay and config.needs_sampler else None
