"""Chooses which activations a micro-batch keeps for its backward pass, from the memory that is free.

The choice depends only on shapes and on a device's memory, so every host, and `tunixctl plan`, makes
the same one. It rests on an estimate, which the compiler then checks.
"""

import logging
from collections.abc import Callable
from typing import Any

import jax
from jax.stages import Compiled, Lowered

from tunix_common.models.config import LayerKind, ModelConfig
from tunix_common.models.decoder import Activation
from tunix_common.models.parameters import axis_sizes
from tunix_common.models.placement import CONTEXT, TENSOR, Placement
from tunix_common.models.tree_recurrence import working_bytes
from tunix_trainer.attention.tiles import GPU_BLOCK
from tunix_trainer.learning.expert_mesh import ROUND_SHARE
from tunix_trainer.learning.head import ACCELERATOR_CHUNK

Kept = tuple[Activation, ...]

# The rest is left to fragmentation and to the programs themselves. A GPU's allocator never moves an
# array, and must find one gap for all of a program's temporary memory.
_TPU_SHARE, _GPU_SHARE = 0.95, 0.9
# A layer's backward pass is taken to hold this many times all of its activations: themselves,
# their gradients, and some of both in float32.
_LAYER_COPIES = 4
# On a GPU it also holds a tile's scores, their weights, and the gradients of both.
_TILE_COPIES = 4
_log = logging.getLogger(__name__)


class Fitted:
    """A lowered program that keeps fewer activations if it turns out to need too much memory."""

    def __init__(self, lower: Callable[[Kept], Lowered], kept: Kept, free: float | None) -> None:
        """`free` is the bytes that it may use. With None, it is compiled as it is."""
        self._lower, self._free = lower, free
        self.kept, self._lowered = kept, lower(kept)

    def compile(self) -> Compiled:
        while self._free is not None and self.kept:
            if compiled := self._compile_within(self._free):
                return compiled
            _log.info("compiling again, as there is no room to keep `%s`", self.kept[-1])
            self.kept = self.kept[:-1]
            self._lowered = self._lower(self.kept)
        return self._lowered.compile()

    def _compile_within(self, free: float) -> Compiled | None:
        try:
            compiled = self._lowered.compile()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                return None
            raise
        # The compiler does not know of the optimizer's state, which this program does not take.
        memory: Any = compiled.memory_analysis()
        return None if memory and memory.temp_size_in_bytes > free else compiled


class RematPolicy:
    """Decides for each length of row, as `train.remat` asks.

    True keeps only each layer's input, and false keeps every `Activation`. None does the latter on
    a CPU, and on a TPU or a GPU keeps those that fit.
    """

    def __init__(
        self, remat: bool | None, model: ModelConfig, placement: Placement, held: int, gradient: int
    ) -> None:
        """`held` is a device's bytes between steps, and `gradient` its bytes of one gradient."""
        self._remat = False if remat is None and placement.on_cpu else remat
        self._model, self._placement, self._gradient = model, placement, gradient
        memory, share = placement.memory_bytes, _GPU_SHARE if placement.on_gpu else _TPU_SHARE
        self._free = memory * share - held if memory else 0

    def choose(self, length: int) -> Kept:
        if self._remat is not None:
            return () if self._remat else tuple(Activation)
        room, chosen = self._free - self._working_bytes(length), []
        for activation, width in self._widths().items():
            if 0 < (size := self._model.layers * self._row_bytes(length, width)) <= room:
                chosen.append(activation)
                room -= size
        return tuple(chosen)

    def fitted(self, length: int, lower: Callable[[Kept], Lowered]) -> Fitted:
        return Fitted(lower, self.choose(length), self._free if self._remat is None else None)

    def kept_bytes(self, length: int) -> float:
        """What the layers' inputs and the layers' chosen activations take on a device."""
        kept = self.choose(length)
        width = self._model.width + sum(n for name, n in self._widths().items() if name in kept)
        return self._model.layers * self._row_bytes(length, width)

    def needed_bytes(self, length: int) -> float:
        """An estimate of all that a micro-batch adds to a device's memory."""
        inputs = self._model.layers * self._row_bytes(length, self._model.width)
        return self._working_bytes(length) - inputs + self.kept_bytes(length)

    def _widths(self) -> dict[Activation, float]:
        """The numbers that each takes for a token of an average layer. The first saves most time."""
        model = self._model
        in_rounds = self._placement.shape.expert > 1
        layers = [_layer_widths(model, model.kind(n), in_rounds) for n in range(model.layers)]
        return {name: sum(layer[name] for layer in layers) / len(layers) for name in layers[0]}

    def _row_bytes(self, length: int, width: float) -> float:
        """What an array of one row takes on each of the row's devices."""
        return (
            length * width * self._placement.dtype.itemsize / self._placement.size(CONTEXT, TENSOR)
        )

    def _working_bytes(self, length: int) -> float:
        """What a micro-batch needs on a device if it keeps only each layer's input."""
        model, placement = self._model, self._placement
        vocabulary = model.vocabulary / placement.mesh.shape[TENSOR]
        # The head's backward pass is over before the layers' begins. It holds the gathered head,
        # that head's gradient, and a chunk's logits with their gradient.
        head = vocabulary * model.width * (placement.dtype.itemsize + 4)
        head += vocabulary * min(length / placement.size(CONTEXT), ACCELERATOR_CHUNK) * 2 * 4
        layer = _LAYER_COPIES * self._row_bytes(length, sum(self._widths().values()))
        # A layer's two halves take turns.
        layer += max(self._experts_bytes(length), self._recurrence_bytes(length))
        if placement.on_gpu:
            heads = model.heads / placement.size(CONTEXT, TENSOR)
            layer += _TILE_COPIES * heads * min(length, GPU_BLOCK) ** 2 * 4
        inputs = model.layers * self._row_bytes(length, model.width)
        return inputs + max(head, layer + self._gradient)

    def _experts_bytes(self, length: int) -> float:
        """A layer's gathered experts, the tokens that are sorted to them, and both's gradients."""
        model, mesh = self._model, self._placement.shape
        if not (experts := model.experts):
            return 0
        units = experts.width / mesh.tensor
        matrices = 3 * experts.count / mesh.expert * model.width * units
        by_token: float = experts.per_token * model.width
        if mesh.expert > 1:
            by_slot = ROUND_SHARE * (model.width + 2 * units)
            by_token = experts.per_token * by_slot + mesh.expert * model.width
        tokens = _LAYER_COPIES * by_token * length / mesh.context
        return (2 * matrices + tokens) * self._placement.dtype.itemsize

    def _recurrence_bytes(self, length: int) -> float:
        if not (linear := self._model.linear):
            return 0
        key_heads = linear.key_heads // self._placement.size(CONTEXT, TENSOR)
        return working_bytes(linear, length, key_heads)


def _layer_widths(model: ModelConfig, kind: LayerKind, in_rounds: bool) -> dict[Activation, int]:
    """Experts that work `in_rounds` keep nothing, as `expert_mesh.py` explains."""
    sizes, units = axis_sizes(model), model.mlp_width
    mixed, projected = sizes["queries"], sizes["queries_and_gates"] + 2 * sizes["keys"]
    if kind.linear:
        mixed, projected = sizes["linear_values"], sizes["channels"] + sizes["linear_values"]
    if kind.routed and model.experts:
        routed = 0 if in_rounds else model.experts.per_token * model.experts.width
        units = routed + model.experts.shared_width
    return {
        Activation.ATTENTION: mixed,
        # A norm after the MLP needs its output too. Otherwise the backward pass never reads it.
        Activation.BLOCK_OUTPUT: model.width * (2 if model.output_norms else 1),
        Activation.QKV: projected,
        Activation.GATE: units,
        Activation.UP: units,
    }
