"""Counts and prices one call of an attention kernel, from the grid that the program gives it.

A kernel's tiles depend on the data. They are counted for a row that one episode fills, with no
window, which has the most: every tile on or below the diagonal.
"""

import base64
import math
import re
from typing import NamedTuple

from jax.experimental.mosaic.dialects import tpu
from jax.extend.mlir import ir

from tunix_trainer.planning.hlo import Computation, Instruction
from tunix_trainer.planning.speeds import SPEEDS, DeviceSpeed

# The matrix products that each kernel makes in a tile.
_PRODUCTS = {"tree_attention_forward": 2, "tree_attention_fused": 5}
# Cycles for one tile of splash attention's forward pass with a head of 128, by the tile's side.
# They are the instruction bundles in public dumps for a v6e, whose clock is assumed.
_FORWARD_CYCLES = {512: 1486, 1024: 4137, 2048: 14_988}
_CYCLES_PER_SECOND = 1.75e9


class KernelCall(NamedTuple):
    """What one call of a kernel does on one device."""

    name: str
    steps: int
    flops: float
    seconds: float


def attention_call(
    call: Instruction, computation: Computation, speed: DeviceSpeed
) -> KernelCall | None:
    """Returns None for a kernel that is not attention's."""
    name = re.search(r"tree_attention_[a-z]+", call.attributes)
    if not name or name[0] not in _PRODUCTS:
        return None
    operands = (computation.shapes(operand)[0].dimensions for operand in call.operands)
    heads, tokens, head_size = next(shape for shape in operands if len(shape) == 3)
    grid, blocks = _grid_and_blocks(call)
    # The first two blocks of three dimensions are those of the queries and of the keys.
    queries, keys, *_ = (block[1] for block in blocks if len(block) == 3)
    tiles = sum(math.ceil(end / keys) for end in range(queries, tokens + 1, queries))
    # On a long row, a backward call has only some of the keys. It declares an exp for each score.
    if declared := re.search(r'"transcendentals":\s*(\d+)', call.attributes):
        tiles = int(declared[1]) // (heads * queries * keys)

    scores, products = heads * tiles * queries * keys, _PRODUCTS[name[0]]
    each = products * _product_seconds(head_size, speed) + _softmax_seconds(queries * keys)
    return KernelCall(
        name[0],
        # The one axis of the grid whose length is data, and so negative here, is that of the tiles.
        steps=math.prod(tiles if length < 0 else length for length in grid),
        flops=2 * scores * head_size * products,
        seconds=scores * each,
    )


def _grid_and_blocks(call: Instruction) -> tuple[list[int], list[list[int]]]:
    """Reads them from the kernel's body, which the program carries as MLIR bytecode."""
    (body,) = re.findall(r'"body":\s*"([^"]*)"', call.attributes)
    with ir.Context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        text = str(ir.Module.parse(base64.b64decode(body)))

    def arrays(key: str) -> list[list[int]]:
        found = re.findall(rf"{key} = array<i64: (.*?)>", text)
        return [[int(n) for n in numbers.split(",")] for numbers in found]

    return arrays("iteration_bounds")[0], arrays("window_bounds")


def _product_seconds(head_size: int, speed: DeviceSpeed) -> float:
    """For one score of one product. A narrow head takes as long as one that fills the unit."""
    return 2 * math.ceil(head_size / speed.matrix_unit) * speed.matrix_unit / speed.flops


def _softmax_seconds(tile_scores: int) -> float:
    """For one score: what the published tile of the nearest size spends beside its two products."""
    side = min(_FORWARD_CYCLES, key=lambda side: abs(side**2 - tile_scores))
    forward = _FORWARD_CYCLES[side] / _CYCLES_PER_SECOND / side**2
    return forward - 2 * _product_seconds(128, SPEEDS["v6e"])
