"""One version of the weights, as the pieces in which it travels.

A piece is a box out of one tensor, such as one device's shard of it. A manifest lists each piece's
place, checksum and owner. Pieces are asked for by their checksum, so it does not matter who supplies
one, or whether it comes whole or as a difference: what is accepted is what the owner described.
"""

import asyncio
import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import ml_dtypes
import numpy as np
import xxhash

from tunix_common.protos.weights_pb2 import Difference, Piece, PieceManifest

T = TypeVar("T")

MAX_PIECE_BYTES = 64_000_000
# A sampler that is further behind gets a full copy, which must take fewer steps than this to arrive.
MAX_DIFFERENCES = 16
DTYPES: dict[str, np.dtype] = {"float32": np.dtype("<f4"), "bfloat16": np.dtype(ml_dtypes.bfloat16)}

_ALIGNMENT = 64
# Apart from asyncio's own threads, where thousands of pieces would queue ahead of a decode step.
_THREADS = ThreadPoolExecutor(min(os.cpu_count() or 1, 32), "weights")
# Apart from those in turn. Differences arrive long before they are all applied, and the first tensor
# would otherwise queue behind every patch, while the devices wait for something to upload.
_ASSEMBLERS = ThreadPoolExecutor(min(os.cpu_count() or 1, 32), "assemble")

Place = tuple[str, tuple[int, ...], tuple[int, ...]]
"""A piece's tensor, start and shape. It is the same in every version, while the mesh is."""


class BadWeights(Exception):
    """Weights are incomplete, damaged, or do not fit the model. The current ones keep serving."""


class HeldPieces:
    """The pieces of one version that this process holds or expects, by checksum.

    A sampler passes pieces on while the rest still arrive, so a reader waits for each with `until`.
    """

    def __init__(self, expected: Iterable[int]) -> None:
        self.expected = frozenset(expected)
        self.arrays: dict[int, np.ndarray] = {}
        """Flat, checked against their checksums, and never changed."""
        self.histories: dict[int, Sequence[Difference]] = {}
        """The last few differences that led to each piece, oldest first.

        A piece is listed here as soon as it has arrived, which may be before it is in `arrays`.
        """
        self._failure: BadWeights | None = None
        self._changed = asyncio.Event()

    def add_history(self, checksum: int, history: Sequence[Difference], size: int) -> None:
        """Keeps as many of the latest differences as are clearly smaller than the piece's `size`."""
        kept = list(history[-MAX_DIFFERENCES:])
        while len(kept) > 1 and sum(difference.ByteSize() for difference in kept) > size / 2:
            del kept[0]
        self.histories[checksum] = kept
        self._wake_readers()

    def add_array(self, checksum: int, array: np.ndarray) -> None:
        self.arrays[checksum] = array
        self.histories.setdefault(checksum, [])
        self._wake_readers()

    def give_up(self) -> None:
        """The missing pieces will not come. Those who wait for them get BadWeights."""
        self._failure = BadWeights("its download was given up")
        self._wake_readers()

    async def until(self, checksum: int, is_in: Mapping[int, T]) -> T:
        """Waits for the piece's entry in `arrays` or in `histories`."""
        while checksum not in is_in:
            if self._failure:
                raise self._failure
            await self._changed.wait()
        return is_in[checksum]

    def _wake_readers(self) -> None:
        self._changed.set()
        self._changed.clear()


async def in_thread(function: Callable[..., T], *arguments: object) -> T:
    """For work on pieces, which NumPy, xxHash and Zstandard do without the interpreter's lock."""
    return await asyncio.get_running_loop().run_in_executor(_THREADS, function, *arguments)


def place_of(piece: Piece) -> Place:
    return piece.tensor, tuple(piece.start), tuple(piece.shape)


def by_tensor(manifest: PieceManifest) -> dict[str, list[Piece]]:
    """In the manifest's order."""
    tensors = defaultdict(list)
    for piece in manifest.pieces:
        tensors[piece.tensor].append(piece)
    return dict(tensors)


def check_manifest(manifest: PieceManifest, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raises BadWeights unless the pieces cover each of these tensors exactly once."""
    if manifest.dtype not in DTYPES:
        raise BadWeights(f"the model has no weights of the type `{manifest.dtype}`")
    if not all(0 <= piece.owner < len(manifest.owners) for piece in manifest.pieces):
        raise BadWeights("a piece has no owner")
    tensors = by_tensor(manifest)
    if missing := shapes.keys() - tensors.keys():
        raise BadWeights(f"the tensor {min(missing)} is missing")
    for name, pieces in tensors.items():
        if name not in shapes:
            raise BadWeights(f"the model has no tensor {name}")
        if not _tile(pieces, shapes[name]):
            raise BadWeights(f"the pieces of {name} do not make up its shape {shapes[name]}")


def _tile(pieces: Sequence[Piece], shape: tuple[int, ...]) -> bool:
    """Whether the boxes fill the shape, with no gap and no overlap.

    Give a box's corners alternating signs. Where boxes meet exactly their corners cancel, so the boxes
    tile the shape if and only if the shape's own corners are all that is left.
    """
    corners: Counter[tuple[int, ...]] = Counter()
    boxes = [(piece.start, piece.shape, 1) for piece in pieces]
    for start, size, sign in [*boxes, ([0] * len(shape), shape, -1)]:
        if not len(start) == len(size) == len(shape) or min(size) < 1:
            return False
        ends = [(first, first + length) for first, length in zip(start, size, strict=True)]
        for number, corner in enumerate(itertools.product(*ends)):
            corners[corner] += -sign if number.bit_count() % 2 else sign
    return not any(corners.values())


async def assemble(pieces: Sequence[Piece], arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Makes a tensor of its pieces, each in a thread. A tensor of one piece is not copied."""
    if len(pieces) == 1:
        return arrays[0].reshape(pieces[0].shape)
    shape = np.max([np.add(piece.start, piece.shape) for piece in pieces], axis=0).tolist()
    tensor = aligned_empty(math.prod(shape), arrays[0].dtype).reshape(shape)
    # As plain integers, which NumPy copies much faster than bfloat16.
    bits = f"u{tensor.itemsize}"

    def place(piece: Piece, array: np.ndarray) -> None:
        box = tuple(slice(a, a + n) for a, n in zip(piece.start, piece.shape, strict=True))
        tensor.view(bits)[box] = array.view(bits).reshape(piece.shape)

    run = asyncio.get_running_loop().run_in_executor
    await asyncio.gather(
        *(run(_ASSEMBLERS, place, *one) for one in zip(pieces, arrays, strict=True))
    )
    return tensor


def aligned_empty(size: int, dtype: np.dtype) -> np.ndarray:
    """A flat array aligned to 64 bytes, which JAX on a CPU can use without copying it."""
    room = np.empty(size * dtype.itemsize + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][: size * dtype.itemsize].view(dtype)


def bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def checksum_of(array: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(bytes_of(array).data)
