"""Puts a LoRA adapter into the form in which PEFT applies it to transformers' modules.

transformers fuses some matrices that have an adapter each here. Their A are stacked and their B are
put on a diagonal, which makes one adapter of a higher rank with the same effect.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tunix_common.config.lora import LoraConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.parameters import factor_names
from tunix_common.models.tensors import FUSED_EXPERTS, FUSED_PROJECTIONS, tensor_shapes

_FUSED = FUSED_PROJECTIONS | FUSED_EXPERTS
_MODULE = re.compile(r"model\.layers\.\d+\.(.+)\.lora_A\.weight")


def peft_adapter(
    adapter: Mapping[str, np.ndarray], config: ModelConfig, lora: LoraConfig
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the tensors, and the keys of `adapter_config.json` that say what they adapt."""
    tensors, shapes = dict(adapter), tensor_shapes(config)
    ranks: dict[str, int] = {}
    for layer in (f"model.layers.{n}." for n in range(config.layers)):
        of_experts = []
        for fused, keys in _FUSED.items():
            if factors := _fuse([layer + key for key in keys], tensors, shapes):
                ranks[fused.removesuffix(".weight")] = factors[0].shape[-2]
                if fused in FUSED_EXPERTS:
                    of_experts.append(factors)
                else:
                    tensors |= zip(factor_names(layer + fused), factors, strict=True)
        # PEFT wraps the experts' module once for each parameter, the last one outermost.
        for depth, (a, b) in enumerate(reversed(of_experts)):
            flat = a.reshape(-1, a.shape[-1]), np.moveaxis(b, 0, -1).reshape(b.shape[1], -1)
            module = f"{layer}mlp.experts{'.base_layer' * depth}"
            tensors |= zip(factor_names(module), flat, strict=True)

    modules = {found[1] for name in tensors if (found := _MODULE.fullmatch(name))}
    modules = {module for module in modules if not module.startswith("mlp.experts")}
    # Beside experts, a bare `up_proj` would name theirs too.
    targets = {module if config.experts else module.rpartition(".")[2] for module in modules}
    settings: dict[str, Any] = {"r": lora.rank, "lora_alpha": lora.alpha}
    settings["target_modules"] = sorted(targets)
    if parameters := sorted(ranks.keys() & FUSED_EXPERTS.keys()):
        settings["target_parameters"] = parameters
    if higher := {name: rank for name, rank in ranks.items() if rank != lora.rank}:
        settings["rank_pattern"] = higher
        settings["alpha_pattern"] = {name: lora.scale * rank for name, rank in higher.items()}
    return tensors, settings


def _fuse(
    matrices: list[str], adapter: dict[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Takes these matrices' factors out of the adapter, and returns the fused matrix's A and B."""
    all_a, all_b = [], []
    for place, matrix in enumerate(matrices):
        if factor_names(matrix)[0] in adapter:
            a, b = map(adapter.pop, factor_names(matrix))
            outputs = [shapes[name][-2] for name in matrices]
            around = sum(outputs[:place]), sum(outputs[place + 1 :])
            all_a.append(a)
            all_b.append(np.pad(b, [(0, 0)] * (b.ndim - 2) + [around, (0, 0)]))
    return (np.concatenate(all_a, -2), np.concatenate(all_b, -1)) if all_a else None
