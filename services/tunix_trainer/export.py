"""Writes a checkpoint as a Hugging Face model folder, or as a PEFT adapter.

`model` is what the run started from. It supplies the configuration and the tokenizer, and after a
LoRA run the weights that the adapter changes.
"""

import json
import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
import psutil
from safetensors.numpy import save_file

from tunix_common.cloud_storage import explaining, open_folder
from tunix_common.config.lora import LoraConfig
from tunix_common.errors import InputError
from tunix_common.models.adapters import Merged
from tunix_common.models.config import ModelConfig, read_model_config
from tunix_common.models.hub import (
    TEMPLATE_FILES,
    TEXT_FILES,
    model_folder,
    read_config,
    split_commit,
)
from tunix_common.models.tensors import (
    StoredTensors,
    as_published,
    tensor_shapes,
    transpose_layers,
    unstack,
)
from tunix_trainer.checkpoints import read_params
from tunix_trainer.learning.lora import adapted_decoder, trained_shapes
from tunix_trainer.peft_format import peft_adapter

# The settings and the tensors of each kind of export.
_MODEL = "config.json", "model.safetensors"
_ADAPTER = "adapter_config.json", "adapter_model.safetensors"


def export(
    model: str, checkpoint_dir: str, step: int, target: Path, lora: LoraConfig | None = None
) -> None:
    source = model_folder(model, weights=lora is not None)
    config = read_model_config(source)
    _check_room(config, target)
    tensors = _read_trained(checkpoint_dir, step, config, lora)
    if lora:
        tensors = Merged(StoredTensors(source, config), dict(tensors), lora).items()
    # A few small steps change less than bfloat16 can hold, so the master weights go out as they are.
    keys = read_config(source) | {"dtype": "float32", "torch_dtype": "float32"}
    _write(source, target, _MODEL, keys, as_published(tensors, config))


def export_adapter(
    model: str, checkpoint_dir: str, step: int, target: Path, lora: LoraConfig
) -> None:
    source = model_folder(model)
    config = read_model_config(source)
    tensors, adapted = peft_adapter(
        trained_tensors(checkpoint_dir, step, config, lora), config, lora
    )
    # As a causal model, Gemma 3 keeps its vision model, and has its text model a level down.
    sees = json.loads((source / "config.json").read_bytes())["model_type"] == "gemma3"
    inner = "model.language_model." if sees else "model."
    tensors = {f"base_model.model.{inner}{n.removeprefix('model.')}": t for n, t in tensors.items()}
    name, commit = split_commit(model)
    keys = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": commit,
        **adapted,
        "exclude_modules": r".*vision_tower\..*" if sees else None,
        "inference_mode": True,
    }
    _write(source, target, _ADAPTER, keys, tensors)


def copy_text_files(source: Path, target: Path) -> None:
    """Copies the configuration, the tokenizer and the chat templates."""
    # A template that another model's export left here would be preferred to this model's own.
    for path in [path for pattern in TEMPLATE_FILES for path in target.glob(pattern)]:
        if not (source / path.relative_to(target)).exists():
            path.unlink()
    for path in (path for pattern in TEXT_FILES for path in source.glob(pattern)):
        if not path.name.endswith(".index.json"):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def trained_tensors(
    checkpoint_dir: str, step: int, config: ModelConfig, lora: LoraConfig | None
) -> Mapping[str, np.ndarray]:
    """What training has changed, under Hugging Face's names: the model, or with LoRA its adapter."""
    return dict(_read_trained(checkpoint_dir, step, config, lora))


def _read_trained(
    checkpoint_dir: str, step: int, config: ModelConfig, lora: LoraConfig | None
) -> Iterable[tuple[str, np.ndarray]]:
    # One parameter at a time, or the whole model would be in memory twice while it is transposed.
    for name, shape in trained_shapes(adapted_decoder(config, lora)).items():
        parts = unstack(transpose_layers(read_params(checkpoint_dir, step, {name: shape})), config)
        yield from ((part, np.ascontiguousarray(tensor)) for part, tensor in parts.items())


def _check_room(config: ModelConfig, target: Path) -> None:
    """Refuses before the download, which for a large model takes long."""
    needed = 4 * sum(map(math.prod, tensor_shapes(config).values()))
    target.mkdir(parents=True, exist_ok=True)
    replaced = sum(path.stat().st_size for path in target.glob(_MODEL[1]))
    if needed > (free := shutil.disk_usage(target).free + replaced):
        raise InputError(
            f"The model takes {needed / 1e9:.1f} GB in float32, and {target} has room for "
            f"{free / 1e9:.1f}. Choose a folder on another disk."
        )
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    if needed > memory:
        raise InputError(
            f"The model takes {needed / 1e9:.1f} GB in float32, and this machine has "
            f"{memory / 1e9:.1f} GB of memory. Export it on a larger one."
        )


def _write(
    source: Path,
    target: Path,
    files: tuple[str, str],
    keys: dict[str, Any],
    tensors: Mapping[str, np.ndarray],
) -> None:
    target.mkdir(parents=True, exist_ok=True)
    copy_text_files(source, target)
    # transformers would combine what an earlier export of the other kind left here with this one.
    for name in (*_MODEL, *_ADAPTER):
        (target / name).unlink(missing_ok=True)
    (target / files[0]).write_text(json.dumps(keys, indent=2) + "\n")
    contiguous = {name: np.ascontiguousarray(t, np.float32) for name, t in tensors.items()}
    save_file(contiguous, target / files[1], metadata={"format": "pt"})


def newest_checkpoints(folder: str) -> list[tuple[int, str]]:
    """Each trainer's latest complete checkpoint, newest first: its step, and its parent folder."""
    with explaining(f"{folder} cannot be read", folder, "objectViewer"):
        found = sorted(
            (int(path.name), str(path.parent))
            for path in open_folder(folder).glob("*/*")
            if path.name.isdigit() and ocp.utils.is_checkpoint_finalized(path)
        )
    if not found:
        raise InputError(f"{folder} holds no complete checkpoint.")
    latest = {trainer: step for step, trainer in found}
    return sorted(((step, trainer) for trainer, step in latest.items()), reverse=True)
