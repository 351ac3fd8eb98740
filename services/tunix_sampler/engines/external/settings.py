"""The settings that vLLM and SGLang-Jax share, and how `sampler.options` is merged in."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.config import ModelConfig


def on_cpu() -> bool:
    """Reads the environment, not JAX: opening the TPU here would lock the engine out of it."""
    return os.environ.get("JAX_PLATFORMS") == "cpu"


def precision(config: RunConfig) -> str:
    usual = "float32" if on_cpu() else "bfloat16"
    return usual if config.precision == "auto" else config.precision


def splits_by_expert(config: RunConfig, model: ModelConfig) -> bool:
    """Whether vLLM gives each device whole experts, rather than a slice of every expert.

    That is the default where it can be, because vLLM pads each slice to 128 units. It is not in
    float32, because vLLM then rounds the experts' output to bfloat16.
    """
    devices = config.sampler.tensor_parallel or 1
    divides = model.experts is not None and devices > 1 and model.experts.count % devices == 0
    usual = divides and precision(config) == "bfloat16"
    return bool(config.sampler.options.get("enable_expert_parallel", usual))


def with_options(
    config: RunConfig, arguments: Callable[..., Any], usual: dict[str, Any], fixed: dict[str, Any]
) -> dict[str, Any]:
    """`sampler.options` may replace the `usual` values, and not the `fixed` ones."""
    engine, options = config.sampler.engine, config.sampler.options
    if unknown := options.keys() - inspect.signature(arguments).parameters.keys():
        raise InputError(
            f"sampler.options: {engine} has no option `{min(unknown)}`. The options are the "
            f"arguments of its {arguments.__name__}."
        )
    if taken := options.keys() & fixed.keys():
        raise InputError(
            f"sampler.options: the sampler sets `{min(taken)}` itself, from the run file or "
            "because training depends on it. Leave it out."
        )
    return usual | options | fixed
