"""Writes a checkpoint as a Hugging Face model folder, or as a PEFT adapter.

`model` is what the run started from. It supplies the configuration and the tokenizer, and after a
LoRA run the weights that the adapter changes.

The tensors pass from the checkpoint to the files a few at a time, so the memory that an export takes
does not grow with the model.
"""

import functools
import json
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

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
    tensor_places,
    tensor_shapes,
    transpose_layers,
)
from tunix_trainer.checkpoints import copy_param
from tunix_trainer.learning.lora import adapted_decoder, trained_shapes
from tunix_trainer.peft_format import peft_adapter

# A larger model is written as several files, each of which is in memory while it is written.
_FILE_BYTES = 2 * 10**9
# A parameter stacks the tensors of all layers. One that is larger than this waits on disk.
_PARAM_BYTES = 10**9
# A tensor in the files joins at most this many of ours: queries, keys and values.
_PARAMS_AT_ONCE = 3
_WRITTEN = ["config.json", "adapter_config.json", "*model*.safetensors", "*.safetensors.index.json"]


def export(
    model: str,
    checkpoint_dir: str,
    step: int,
    target: Path,
    lora: LoraConfig | None = None,
    dtype: str = "float32",
) -> None:
    _check_room(read_model_config(model_folder(model)), target, dtype)
    source = model_folder(model, weights=lora is not None)
    config = read_model_config(source)
    tensors: Mapping[str, np.ndarray]
    if lora:  # Rounded only after the sum.
        adapter = dict(TrainedTensors(checkpoint_dir, step, config, lora))
        tensors = Merged(StoredTensors(source, config), adapter, lora)
    else:
        tensors = TrainedTensors(checkpoint_dir, step, config, None, dtype, scratch=target)
    keys = read_config(source) | {"dtype": dtype, "torch_dtype": dtype}
    _write(source, target, keys, _in_files(as_published(tensors, config), dtype))


def export_adapter(
    model: str,
    checkpoint_dir: str,
    step: int,
    target: Path,
    lora: LoraConfig,
    dtype: str = "float32",
) -> None:
    source = model_folder(model)
    config = read_model_config(source)
    tensors, adapted = peft_adapter(
        TrainedTensors(checkpoint_dir, step, config, lora), config, lora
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
    file = {name: np.ascontiguousarray(tensor, dtype) for name, tensor in tensors.items()}
    _write(source, target, keys, [file], prefix="adapter_")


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


class TrainedTensors(Mapping[str, np.ndarray]):
    """What training has changed, under Hugging Face's names: the model, or with LoRA its adapter.

    Each is read from the checkpoint when it is asked for, which is quick in the mapping's own order.
    """

    def __init__(
        self,
        checkpoint_dir: str,
        step: int,
        config: ModelConfig,
        lora: LoraConfig | None,
        dtype: str = "float32",
        scratch: Path | None = None,
    ) -> None:
        shapes = trained_shapes(adapted_decoder(config, lora))
        self._places = {
            name: (param, place)
            for param in shapes
            for name, place in tensor_places(param, config).items()
        }

        @functools.lru_cache(_PARAMS_AT_ONCE)
        def read(param: str) -> np.ndarray:
            array = _empty(shapes[param].shape, dtype, scratch)
            copy_param(checkpoint_dir, step, param, array)
            return transpose_layers({param: array})[param]

        self._read = read

    def __getitem__(self, name: str) -> np.ndarray:
        param, place = self._places[name]
        array = self._read(param)
        return np.array(array if place is None else array[place], order="C")

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def _empty(shape: tuple[int, ...], dtype: str, scratch: Path | None) -> np.ndarray:
    if scratch is None or math.prod(shape) * np.dtype(dtype).itemsize <= _PARAM_BYTES:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile(dir=scratch) as file:  # Its space is freed with the array.
        return np.memmap(file, dtype, "w+", shape=shape)


def _check_room(config: ModelConfig, target: Path, dtype: str) -> None:
    """Refuses before the download, which for a large model takes long."""
    size = np.dtype(dtype).itemsize
    needed = size * sum(map(math.prod, tensor_shapes(config).values()))
    params = (
        size * math.prod(s.shape) for s in trained_shapes(adapted_decoder(config, None)).values()
    )
    # One more than are kept, since the next is read before the oldest goes.
    needed += sum(sorted(n for n in params if n > _PARAM_BYTES)[-_PARAMS_AT_ONCE - 1 :])
    target.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(target).free):
        cure = ", or add --dtype bfloat16" if dtype == "float32" else ""
        raise InputError(
            f"Writing the model in {dtype} takes {needed / 1e9:.1f} GB, and {target} has room for "
            f"{free / 1e9:.1f}. Choose a folder on another disk{cure}."
        )


def _in_files(
    tensors: Iterable[tuple[str, np.ndarray]], dtype: str
) -> Iterator[dict[str, np.ndarray]]:
    file: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        converted = np.ascontiguousarray(tensor, dtype)
        if file and size + converted.nbytes > _FILE_BYTES:
            yield file
            file.clear()
            size = 0
        file[name] = converted
        size += converted.nbytes
    yield file


def _write(
    source: Path,
    target: Path,
    keys: dict[str, Any],
    files: Iterable[dict[str, np.ndarray]],
    prefix: str = "",
) -> None:
    """An earlier export in `target` stays whole until the new one has been read and written."""
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.absolute(), prefix=".draft-") as drafts:
        contents, size = [], 0
        for number, tensors in enumerate(files):
            save_file(tensors, Path(drafts, str(number)), metadata={"format": "pt"})
            contents.append(list(tensors))
            size += sum(tensor.nbytes for tensor in tensors.values())
        copy_text_files(source, target)
        # transformers would combine what an earlier export of another kind left here with this one.
        for path in {path for pattern in _WRITTEN for path in target.glob(pattern)}:
            path.unlink()
        settings = target / f"{prefix}config.json"
        settings.write_text(json.dumps(keys, indent=2) + "\n")
        index: dict[str, str] = {}
        for number, names in enumerate(contents):
            part = f"-{number + 1:05}-of-{len(contents):05}" if len(contents) > 1 else ""
            file = Path(drafts, str(number)).rename(target / f"{prefix}model{part}.safetensors")
            shutil.copymode(settings, file)  # safetensors lets only the owner read it.
            index |= dict.fromkeys(names, file.name)
    if len(contents) > 1:
        text = json.dumps({"metadata": {"total_size": size}, "weight_map": index}, indent=2)
        (target / "model.safetensors.index.json").write_text(text + "\n")
