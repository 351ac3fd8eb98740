"""Translates between the decoder's parameters, their tensors, and a model's safetensors files.

`parameters.py` says what the first two are. Most tensors are in the files as they are. Some are
fused there with others, and a layer's experts may be there one by one.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from tunix_common.errors import InputError
from tunix_common.models.config import ModelConfig
from tunix_common.models.hub import weight_files
from tunix_common.models.parameters import (
    EMBEDDING,
    HEAD,
    Shape,
    is_transposed,
    parameter_named,
    parameters,
)

# Beside a vision model, the text model is under a prefix. `mtp` predicts further tokens, for
# speculative decoding.
_NOT_TEXT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\.")
_TEXT_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
# Tensors that files join along their outputs, by the name that they have there.
FUSED_PROJECTIONS = {
    "linear_attn.in_proj_qkv.weight": [f"linear_attn.in_proj_{part}.weight" for part in "qkv"]
}
FUSED_EXPERTS = {
    "mlp.experts.gate_up_proj": ["mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight"],
    "mlp.experts.down_proj": ["mlp.experts.down_proj.weight"],
}


def tensor_names(param: str, config: ModelConfig) -> list[str]:
    """The tensors of a parameter of the decoder or of an adapter. Any other has none."""
    parameter = parameter_named(param, config)
    return parameter.tensors if parameter else []


def tensor_shapes(config: ModelConfig) -> dict[str, Shape]:
    return {name: p.tensor_shape for p in parameters(config).values() for name in p.tensors}


def tensor_places(param: str, config: ModelConfig) -> dict[str, int | None]:
    """Each of a parameter's tensors, with its place in the stack, or None if there is no stack."""
    parameter = parameter_named(param, config)
    if parameter is None:
        return {}
    return {name: n if parameter.layers else None for n, name in enumerate(parameter.tensors)}


def transpose_layers(params: Mapping[str, Any]) -> dict[str, Any]:
    """Swaps between the orientations of parameters and tensors. Takes JAX or NumPy arrays."""
    return {
        name: array.swapaxes(-1, -2) if is_transposed(name) else array
        for name, array in params.items()
    }


def stack_param(param: str, tensors: Mapping[str, np.ndarray], config: ModelConfig) -> np.ndarray:
    """Makes a parameter of its tensors."""
    places = tensor_places(param, config)
    parts = list(transpose_layers({name: tensors[name] for name in places}).values())
    return parts[0] if None in places.values() else np.stack(parts)


class _Source(NamedTuple):
    """Where a tensor is in a model's files."""

    names: list[str]
    """One stored tensor, or one for each expert."""
    shape: Shape
    """The shape of each of those."""
    first_output: int | None = None
    """Where it starts within a fused tensor."""
    by_expert: bool = False


def _sources(config: ModelConfig, fused_experts: bool) -> dict[str, _Source]:
    shapes = tensor_shapes(config)
    sources = {name: _Source([name], shape) for name, shape in shapes.items()}
    for layer in (f"model.layers.{n}." for n in range(config.layers)):
        for fused, keys in (FUSED_PROJECTIONS | FUSED_EXPERTS).items():
            parts = {layer + key: shapes[layer + key] for key in keys if layer + key in shapes}
            outputs, first = sum(shape[-2] for shape in parts.values()), 0
            for name, shape in parts.items():
                if fused in FUSED_EXPERTS and not fused_experts:
                    names = [expert_name(name, expert) for expert in range(shape[0])]
                    sources[name] = _Source(names, shape[1:], by_expert=True)
                else:
                    whole = (*shape[:-2], outputs, shape[-1])
                    sources[name] = _Source([layer + fused], whole, first)
                first += shape[-2]
    return sources


def expert_name(stacked: str, expert: int) -> str:
    """What files call one expert's part of a tensor."""
    return stacked.replace(".experts.", f".experts.{expert}.")


def as_published(
    tensors: Mapping[str, np.ndarray], config: ModelConfig
) -> Iterator[tuple[str, np.ndarray]]:
    """A model's tensors, one by one, in the form in which its family's files hold them."""
    sources = _sources(config, config.experts is not None and config.experts.fused_in_files)
    parts_of = defaultdict(list)
    for name, source in sources.items():
        parts_of[source.names[0]].append(name)
    for stored, parts in parts_of.items():
        if len(parts) > 1:
            parts.sort(key=lambda part: sources[part].first_output or 0)
            yield stored, np.concatenate([tensors[part] for part in parts], axis=-2)
        elif sources[parts[0]].by_expert:
            yield from zip(sources[parts[0]].names, tensors[parts[0]], strict=True)
        else:
            yield stored, tensors[parts[0]]


class StoredTensors(Mapping[str, np.ndarray]):
    """The tensors in a model's safetensors files, in whichever form those hold them.

    Names and shapes are checked against the configuration at once. A tensor's data is read from
    disk each time that it is asked for.
    """

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._config = config
        self._files: dict[str, tuple[Any, str]] = {}  # each tensor's file, and its name there
        for path in weight_files(folder):
            try:
                file = safe_open(path, "numpy")
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} cannot be read as safetensors: {error}") from error
            for name in filterfalse(_NOT_TEXT.match, file.keys()):
                self._files[_TEXT_PREFIX.sub("", name)] = file, name
        self._shapes = tensor_shapes(config)
        # transformers reads both forms for any family, and may save another than it read.
        fused_experts = any(
            f"model.layers.{layer}.{fused}" in self._files
            for layer in config.routed_layers
            for fused in FUSED_EXPERTS
        )
        self._sources = _sources(config, fused_experts)
        if problem := self._find_problem(config):
            raise InputError(f"{folder}: {problem}.")

    def _find_problem(self, config: ModelConfig) -> str | None:
        if not config.tied_head and HEAD not in self._files:
            return f"there is no tensor {HEAD}, but config.json does not set tie_word_embeddings"
        expected = {name: s.shape for s in self._sources.values() for name in s.names}
        for name, shape in expected.items():
            if name not in self._files:
                return f"the tensor {name} is missing"
            if (found := tuple(self._unread(name).get_shape())) != shape:
                return f"the tensor {name} has shape {found}, but config.json implies {shape}"
        for name in self._files.keys() - expected.keys():
            if name == HEAD and not np.array_equal(self._read(HEAD), self[f"model.{EMBEDDING}"]):
                return (
                    f"config.json sets tie_word_embeddings, but {HEAD} differs from the embedding"
                )
            if name != HEAD and not name.endswith("rotary_emb.inv_freq"):
                return f"the tensor {name} has no place in the model that config.json describes"
        return None

    def shard(self, param: str, index: tuple[slice, ...]) -> np.ndarray:
        """Reads `index` of one of the decoder's parameters, in float32, and none of the rest."""
        parameter = parameters(self._config)[param]
        if not parameter.layers:
            return np.asarray(self.part(parameter.tensors[0], index), np.float32)
        names, box = parameter.tensors[index[0]], index[1:]
        if parameter.row.transposed:
            box = (*box[:-2], box[-1], box[-2])
        parts = transpose_layers({name: self.part(name, box) for name in names})
        return np.stack(list(parts.values()), dtype=np.float32)

    def part(self, name: str, box: tuple[slice, ...]) -> np.ndarray:
        """Reads `box` of a tensor, in the stored precision, and none of the rest."""
        source = self._sources[name]
        if source.by_expert:
            return np.stack([self._unread(expert)[box[1:]] for expert in source.names[box[0]]])
        if (first := source.first_output) is not None:
            start, stop, _ = box[-2].indices(self._shapes[name][-2])
            box = (*box[:-2], slice(first + start, first + stop), box[-1])
        return self._unread(source.names[0])[box]

    def _unread(self, name: str) -> Any:
        file, stored_name = self._files[name]
        return file.get_slice(stored_name)

    def _read(self, name: str) -> np.ndarray:
        file, stored_name = self._files[name]
        return file.get_tensor(stored_name)

    def __getitem__(self, name: str) -> np.ndarray:
        if self._sources[name].names == [name]:
            return self._read(name)
        return self.part(name, (slice(None),) * len(self._shapes[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
