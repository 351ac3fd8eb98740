"""The frequencies of rotary position embeddings (RoPE), under each kind of `rope_scaling`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Rotary:
    """A rotary embedding, with any context scaling already applied to its frequencies."""

    frequencies: tuple[float, ...]
    """Radians per position, for each pair of a head's dimensions that is turned."""
    magnitude: float = 1.0
    """Multiplies the cosines and sines. This is YaRN's attention factor."""


def rope_type(config: dict[str, Any]) -> str:
    """The kind of scaling that a `config.json` asks for, such as `default` or `yarn`."""
    keys = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    return str(keys.get("rope_type", keys.get("type", "default")))


def read_rotary(config: dict[str, Any], head_size: int, partial: bool = False) -> Rotary:
    """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.

    `partial` says that the family may turn only the first part of each head.
    """
    keys = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    if (share := keys.get("partial_rotary_factor", 1)) not in (1, None):
        if not partial:
            raise ValueError("partial_rotary_factor is not supported in this family")
        if not 0 < share < 1 or int(head_size * share) % 2 or head_size * share < 2:
            raise ValueError(f"partial_rotary_factor `{share}` is not some pairs of head_dim")
        head_size = int(head_size * share)
    theta = keys.get("rope_theta", 10_000)
    plain = theta ** -(np.arange(0, head_size, 2) / head_size)
    kind = rope_type(config)
    if kind == "default":
        return Rotary(tuple(plain))
    if kind == "linear":
        kept, magnitude = np.zeros_like(plain), 1.0
    elif kind == "llama3":
        turns = keys["original_max_position_embeddings"] * plain / (2 * math.pi)
        low, high = keys["low_freq_factor"], keys["high_freq_factor"]
        kept, magnitude = np.clip((turns - low) / (high - low), 0, 1), 1.0
    elif kind == "yarn":
        kept, magnitude = _yarn(keys, theta, head_size)
    else:
        # `dynamic` and `longrope` change with the sequence's length, so no prefix could be shared.
        raise ValueError(
            f"rope_type `{kind}` is not supported, only default, linear, llama3 and yarn"
        )
    return Rotary(tuple(plain * (kept + (1 - kept) / keys["factor"])), magnitude)


def _yarn(keys: dict[str, Any], theta: float, head_size: int) -> tuple[np.ndarray, float]:
    """How much of each frequency is left unstretched, and the magnitude that makes up for the rest."""
    context = keys.get("original_max_position_embeddings") or keys["max_position_embeddings"]

    def pair_that_turns(times: float) -> float:
        return head_size / 2 * math.log(context / (2 * math.pi * times), theta)

    def growth(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(keys["factor"], 1))

    first = pair_that_turns(keys.get("beta_fast") or 32)
    last = pair_that_turns(keys.get("beta_slow") or 1)
    if keys.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    stretched = np.clip((np.arange(head_size // 2) - first) / (last - first or 1e-3), 0, 1)
    magnitude = growth(1)
    if keys.get("mscale") and keys.get("mscale_all_dim"):
        magnitude = growth(keys["mscale"]) / growth(keys["mscale_all_dim"])
    return 1 - stretched, keys.get("attention_factor") or magnitude
