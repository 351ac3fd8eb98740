"""Refuses episodes that are longer than the model's context, past which it writes nonsense."""

from typing import Any

from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.hub import model_folder, read_config


def check_context(config: RunConfig) -> None:
    longest = config.rollout.max_episode_tokens
    context = context_length(read_config(model_folder(config.model)))
    if context is not None and longest > context:
        raise InputError(
            f"rollout.max_episode_tokens: {longest} is more than the model's context of {context} "
            "tokens. Lower it, or stretch the context with `rope_scaling` in the model's config.json."
        )


def context_length(keys: dict[str, Any]) -> int | None:
    """The positions that a `config.json` allows for, or None if it does not say."""
    stated = keys.get("max_position_embeddings")
    if not isinstance(stated, int):
        return None
    rope = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    # Llama 3 and Gemma 3 state the stretched length. Others may state the one before stretching.
    kind = rope.get("rope_type", rope.get("type"))
    if kind not in ("linear", "yarn") or keys.get("model_type") == "gemma3_text":
        return stated
    original = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(original * rope.get("factor", 1)))
