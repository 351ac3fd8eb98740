"""Publishes to a sampler that shares the trainer's devices. The weights never leave them.

No snapshot is taken either. In its own turn the sampler reads the trainer's arrays, a tensor at a
time, so an update needs no room for a second copy of the model.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax import Array

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Params
from tunix_common.models.hub import model_folder
from tunix_common.models.parameters import is_transposed
from tunix_common.models.placement import Placement
from tunix_common.models.tensors import tensor_places
from tunix_common.protos.weights_pb2 import Probe
from tunix_common.runtime.sharing import SharedDevices
from tunix_trainer.learning.learner import Learner
from tunix_trainer.weights.probe import make_probe, probe_tokens
from tunix_trainer.weights.publisher import Compute


class InPlacePublisher:
    """Stands in for `Publisher` when trainer and sampler are one process."""

    def __init__(self, config: RunConfig, model: ModelConfig, shared: SharedDevices) -> None:
        self._model = model
        self._shared = shared
        self._probe_tokens = probe_tokens(model_folder(config.model), model.vocabulary)
        self._learner: Learner
        self._published = -1

    # What the training loop calls

    @property
    def oldest_served(self) -> int | None:
        return self._shared.served

    def wants(self, version: int) -> bool:
        return version > self._published

    async def take(self, learner: Learner, compute: Compute) -> None:
        self._learner, self._published = learner, learner.version
        self._shared.publish(self)

    # What the sampler calls, as `TrainerWeights`

    @property
    def version(self) -> int:
        return self._learner.version

    def tensors(self) -> Mapping[str, Array]:
        return _DeviceTensors(self._learner.policy(), self._model, self._learner.placement)

    def probe(self) -> Probe:
        learner = self._learner
        logits = learner.probe(self._probe_tokens)
        return make_probe(self._probe_tokens, logits, learner.placement.dtype.name)


class _DeviceTensors(Mapping[str, Array]):
    """Parameters as Hugging Face's tensors, in the samplers' precision, each made on request."""

    def __init__(self, params: Params, model: ModelConfig, placement: Placement) -> None:
        self._placement = placement
        self._places = {
            name: (array, place, is_transposed(param))
            for param, array in params.items()
            for name, place in tensor_places(param, model).items()
        }

    def __getitem__(self, name: str) -> Array:
        # JAX would take a sharded array through the host to shard it in the sampler's way. From
        # one device, it copies each slice directly.
        return _tensor(*self._places[name], self._placement).addressable_data(0)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _tensor(param: Array, place: Any, transposed: bool, placement: Placement) -> Array:
    """One layer of a stacked parameter, or with None a whole one, replicated on the mesh."""
    tensor = (param if place is None else param[place]).astype(placement.dtype)
    return placement.constrain(tensor.swapaxes(-1, -2) if transposed else tensor)
