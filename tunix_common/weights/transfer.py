"""Sends and receives weights, in full or as differences from those that the receiver holds.

Weights are named by their checksum and never change. What `fetch` returns equals, bit for bit, what
the trainer described, whoever relayed it and however it was encoded.
"""

import asyncio
import functools
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import grpc
import ml_dtypes
import numpy as np
import xxhash

from tunix_common.protos import weights_pb2, weights_pb2_grpc
from tunix_common.protos.weights_pb2 import FetchRequest, FetchResponse, Manifest, Tensor
from tunix_common.rpc.server import Server
from tunix_common.telemetry import recorder
from tunix_common.weights.differences import (
    apply_patches,
    count_patches,
    make_patches,
    share_changed,
)

_SERVICE = weights_pb2.DESCRIPTOR.services_by_name["WeightsService"].full_name
_CHUNK_BYTES = 2**20
_ALIGNMENT = 64
_MOST_DIFFERENCES = 8
# Past this share of changed elements, coding a difference costs more time than sending it saves.
_MOST_CHANGED = 0.25
_DTYPES: dict[str, np.dtype] = {
    "float32": np.dtype("<f4"),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}

_Read = Callable[[], Awaitable[FetchResponse]]


class BadWeights(Exception):
    """Weights are incomplete, damaged, or do not fit the model. The current ones keep serving."""


@dataclass(frozen=True)
class Difference:
    """The lossless, compressed change from one published set of weights to the next."""

    base: int
    """The checksum of the weights that it applies to."""
    patches: Sequence[Sequence[bytes]]
    """For each tensor, one patch for each block of its elements. See `differences.py`."""

    @property
    def size(self) -> int:
        return sum(len(patch) for patches in self.patches for patch in patches)


@dataclass(frozen=True)
class Weights:
    """One version's tensors in host memory, under Hugging Face's names.

    `entries` has each tensor's name, type, shape and checksum, in the order in which they are sent.
    """

    entries: Sequence[Tensor]
    tensors: Mapping[str, np.ndarray]
    differences: Sequence[Difference] = ()
    """The last few steps to these weights, oldest first, for samplers that skipped versions."""

    @functools.cached_property
    def checksum(self) -> int:
        return _checksum_of_all(self.entries)

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.tensors.values())


def describe(tensors: Mapping[str, np.ndarray]) -> Weights:
    """Makes `Weights` of these tensors, by computing their checksums."""
    tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    entries = [
        Tensor(name=name, dtype=array.dtype.name, shape=array.shape, checksum=_checksum(array))
        for name, array in tensors.items()
    ]
    return Weights(entries, tensors)


def with_difference(new: Weights, old: Weights, *, always: bool = False) -> Weights:
    """Adds the difference from `old`, if few enough elements have changed or with `always`."""
    pairs = [(old.tensors[name], array) for name, array in new.tensors.items()]
    changed = sum(share_changed(*pair) * pair[0].nbytes for pair in pairs)
    if changed > _MOST_CHANGED * new.size and not always:
        return new
    with ThreadPoolExecutor() as threads:
        difference = Difference(old.checksum, list(threads.map(lambda p: make_patches(*p), pairs)))
    return _remember(new, [*old.differences, difference])


def _remember(weights: Weights, differences: Sequence[Difference]) -> Weights:
    """Attaches the latest differences, as many as are clearly cheaper than a full copy."""
    kept = list(differences[-_MOST_DIFFERENCES:])
    while len(kept) > 1 and sum(difference.size for difference in kept) > weights.size / 2:
        del kept[0]
    return replace(weights, differences=kept)


class WeightsServer:
    """Serves `WeightsService.Fetch` for one version, on the trainer and on samplers that relay it.

    Assign `weights` to replace that version. A download that has begun finishes with the old one.
    """

    def __init__(self) -> None:
        self.weights: Weights | None = None
        self.sent_bytes = 0

    def add_to(self, server: Server) -> None:
        def register(weights_server: WeightsServer, server: grpc.aio.Server) -> None:
            # With no serializer, since `Fetch` yields bytes.
            handler: grpc.RpcMethodHandler[FetchRequest, bytes]
            handler = grpc.unary_stream_rpc_method_handler(
                weights_server.Fetch, FetchRequest.FromString
            )
            service = grpc.method_handlers_generic_handler(_SERVICE, {"Fetch": handler})
            server.add_generic_rpc_handlers([service])

        server.add(self, register, weights_pb2.DESCRIPTOR)

    async def Fetch(
        self, request: FetchRequest, context: grpc.aio.ServicerContext
    ) -> AsyncIterator[bytes]:
        if self.weights is None or self.weights.checksum != request.checksum:
            await context.abort(grpc.StatusCode.NOT_FOUND, "These weights are not held here.")
        base = request.base if request.HasField("base") else None
        with recorder.span("weights_send"):
            for response in _responses(self.weights, base):
                self.sent_bytes += len(response)
                yield response


def _responses(weights: Weights, base: int | None) -> Iterator[bytes]:
    steps = list(itertools.dropwhile(lambda step: step.base != base, weights.differences))
    manifest = Manifest(tensors=weights.entries, bases=[step.base for step in steps])
    yield FetchResponse(manifest=manifest).SerializeToString()
    if steps:
        yield from (_chunk(patch) for step in steps for own in step.patches for patch in own)
        return
    for data in map(_bytes_of, weights.tensors.values()):
        for start in range(0, len(data), _CHUNK_BYTES):
            yield _chunk(data[start : start + _CHUNK_BYTES].data)


def _chunk(data: bytes | memoryview) -> bytes:
    """`FetchResponse(chunk=data)`, serialized. Protobuf's own copies would halve the rate."""
    header, length = bytearray([FetchResponse.CHUNK_FIELD_NUMBER << 3 | 2]), len(data)
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    header.append(length)
    return b"".join([header, data])


async def fetch(
    source: weights_pb2_grpc.WeightsServiceStub,
    checksum: int,
    shapes: Mapping[str, tuple[int, ...]],
    base: Weights | None = None,
    *,
    patience: float | None = None,
) -> Weights:
    """Returns the weights with this checksum, which must have exactly these tensors.

    They have `differences` only if they came that way. Raises TimeoutError if the source is silent
    for `patience` seconds.
    """
    call = source.Fetch(FetchRequest(checksum=checksum, base=base.checksum if base else None))

    async def read() -> FetchResponse:
        async with asyncio.timeout(patience):
            response = await call.read()
        if response is grpc.aio.EOF:
            raise BadWeights("the stream ended early")
        return response

    try:
        manifest = (await read()).manifest
        _check_manifest(manifest, checksum, shapes)
        if not manifest.bases:
            tensors = {entry.name: await _read_tensor(read, entry) for entry in manifest.tensors}
            return Weights(manifest.tensors, tensors)
        if base is None or manifest.bases[0] != base.checksum:
            raise BadWeights("the difference is from weights that this sampler does not hold")
        differences = [await _read_difference(read, manifest, one) for one in manifest.bases]
    finally:
        call.cancel()
    return await asyncio.to_thread(_patched, base, manifest.tensors, differences)


def _check_manifest(
    manifest: Manifest, checksum: int, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    if missing := shapes.keys() - {entry.name for entry in manifest.tensors}:
        raise BadWeights(f"the tensor {min(missing)} is missing")
    for entry in manifest.tensors:
        if shapes.get(entry.name) != tuple(entry.shape) or entry.dtype not in _DTYPES:
            raise BadWeights(
                f"the model has no {entry.dtype} tensor {entry.name} of shape {entry.shape}"
            )
    if _checksum_of_all(manifest.tensors) != checksum:
        raise BadWeights("these are not the weights that the trainer named")


async def _read_tensor(read: _Read, entry: Tensor) -> np.ndarray:
    array = _aligned_empty(entry.shape, _DTYPES[entry.dtype])
    rest, digest = _bytes_of(array), xxhash.xxh3_64()
    while len(rest):
        chunk = (await read()).chunk
        if not 0 < len(chunk) <= len(rest):
            raise BadWeights(f"the tensor {entry.name} does not have {array.nbytes} bytes")
        digest.update(chunk)
        rest[: len(chunk)] = np.frombuffer(chunk, np.uint8)
        rest = rest[len(chunk) :]
    if digest.intdigest() != entry.checksum:
        raise BadWeights(f"the tensor {entry.name} has a wrong checksum")
    return array


def _aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An array aligned to 64 bytes, which JAX on a CPU can use without copying it."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


async def _read_difference(read: _Read, manifest: Manifest, base: int) -> Difference:
    counts = [count_patches(math.prod(entry.shape)) for entry in manifest.tensors]
    return Difference(base, [[(await read()).chunk for _ in range(count)] for count in counts])


def _patched(base: Weights, entries: Sequence[Tensor], differences: list[Difference]) -> Weights:
    def patch(index: int, entry: Tensor) -> tuple[str, np.ndarray]:
        # The engine and other samplers may still be reading the base.
        array = base.tensors[entry.name].copy()
        try:
            for difference in differences:
                apply_patches(array, difference.patches[index])
        except ValueError as error:
            raise BadWeights(f"the tensor {entry.name}: {error}") from error
        if _checksum(array) != entry.checksum:
            raise BadWeights(f"the tensor {entry.name} has a wrong checksum")
        return entry.name, array

    with ThreadPoolExecutor() as threads:
        tensors = dict(threads.map(patch, range(len(entries)), entries))
    return _remember(Weights(entries, tensors), [*base.differences, *differences])


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _checksum(array: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(_bytes_of(array).data)


def _checksum_of_all(entries: Sequence[Tensor]) -> int:
    return _checksum(np.array([entry.checksum for entry in entries], "<u8"))
