"""Sends and receives pieces of the weights, each whole or as differences from one that is held."""

import asyncio
import itertools
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from typing import Any

import grpc
import numpy as np
import xxhash
from google.protobuf.message import Message

from tunix_common.protos import weights_pb2
from tunix_common.protos.weights_pb2 import (
    Difference,
    FetchPiecesRequest,
    FetchPiecesResponse,
    Piece,
    PieceManifest,
)
from tunix_common.protos.weights_pb2_grpc import PiecesServiceStub
from tunix_common.rpc.server import Server
from tunix_common.telemetry import recorder
from tunix_common.weights.differences import apply_patches
from tunix_common.weights.pieces import (
    DTYPES,
    BadWeights,
    HeldPieces,
    aligned_empty,
    assemble,
    by_tensor,
    bytes_of,
    checksum_of,
    in_thread,
    place_of,
)

_CHUNK_BYTES = 2**20
_CHUNK_FIELD = 2  # In the responses of both `FetchPieces` and `Fetch`.


class PieceServer:
    """Serves `FetchPieces`, on each host of the trainer and on samplers that pass weights on.

    A call that has begun is finished, even if its version is dropped from `versions` meanwhile.
    """

    def __init__(self) -> None:
        self.versions: dict[int, HeldPieces] = {}
        self.sent_bytes = 0

    def add_to(self, server: Server) -> None:
        add_byte_stream(server, "PiecesService", self.FetchPieces, FetchPiecesRequest)

    async def FetchPieces(
        self, request: FetchPiecesRequest, context: grpc.aio.ServicerContext
    ) -> AsyncIterator[bytes]:
        held = self.versions.get(request.version)
        if held is None or not held.expected.issuperset(one.checksum for one in request.pieces):
            await context.abort(grpc.StatusCode.NOT_FOUND, "These weights are not held here.")
        with recorder.span("weights_send", f"version {request.version}"):
            try:
                for wanted in request.pieces:
                    for response in await _responses(held, wanted):
                        self.sent_bytes += len(response)
                        yield response
            except BadWeights as error:
                await context.abort(
                    grpc.StatusCode.NOT_FOUND, f"This sampler has no copy: {error}."
                )


async def _responses(held: HeldPieces, wanted: FetchPiecesRequest.Wanted) -> Iterator[bytes]:
    # Differences are passed on as soon as they arrive, before this process has applied them.
    history = await held.until(wanted.checksum, held.histories)
    if wanted.HasField("base"):
        steps = list(itertools.dropwhile(lambda step: step.base != wanted.base, history))
        if steps:
            return iter([FetchPiecesResponse(differences={"steps": steps}).SerializeToString()])
    return chunks_of(await held.until(wanted.checksum, held.arrays))


def chunks_of(array: np.ndarray) -> Iterator[bytes]:
    """Serialized responses whose `chunk`s are the array. Protobuf's own copies would halve the rate."""
    data = bytes_of(array)
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        header, length = bytearray([_CHUNK_FIELD << 3 | 2]), len(chunk)
        while length > 0x7F:
            header.append(length & 0x7F | 0x80)
            length >>= 7
        header.append(length)
        yield b"".join([header, chunk.data])


def add_byte_stream(
    server: Server, service: str, method: Callable[..., Any], request: type[Message]
) -> None:
    """Serves a call of `weights.proto` whose method yields responses that are already serialized."""
    name = weights_pb2.DESCRIPTOR.services_by_name[service].full_name
    handler: grpc.RpcMethodHandler[Any, bytes]
    handler = grpc.unary_stream_rpc_method_handler(method, request.FromString)
    handlers = [grpc.method_handlers_generic_handler(name, {method.__name__: handler})]
    server.add(
        method, lambda _, inner: inner.add_generic_rpc_handlers(handlers), weights_pb2.DESCRIPTOR
    )


class Download:
    """Gathers one version's pieces, from as many sources as it takes.

    A source that fails costs only the pieces that it had not yet supplied.
    """

    def __init__(self, version: int, manifest: PieceManifest, base: "Download | None") -> None:
        """`base` is an earlier download that is complete. Pieces may come as differences from it."""
        self.version = version
        self.manifest = manifest
        self.held = HeldPieces(piece.checksum for piece in manifest.pieces)
        self.whole_bytes = 0
        """The size of the pieces that did not come as differences."""
        self._dtype = DTYPES[manifest.dtype]
        self._base = base.held if base else HeldPieces(())
        self._base_at = {place_of(p): p.checksum for p in base.manifest.pieces} if base else {}
        for unchanged in self.held.expected & self._base.arrays.keys():
            self.held.histories[unchanged] = self._base.histories[unchanged]
            self.held.add_array(unchanged, self._base.arrays[unchanged])

    @property
    def missing(self) -> list[Piece]:
        """In the manifest's order. Of pieces with equal bytes, only the first."""
        first: dict[int, Piece] = {}
        for piece in self.manifest.pieces:
            if piece.checksum not in self.held.arrays:
                first.setdefault(piece.checksum, piece)
        return list(first.values())

    @property
    def is_in_full(self) -> bool:
        """Whether most of it came whole."""
        return 2 * self.whole_bytes > sum(array.nbytes for array in self.held.arrays.values())

    def drop_base(self) -> None:
        """Call this once nothing is missing, or each download would keep all earlier ones alive."""
        self._base, self._base_at = HeldPieces(()), {}

    async def fetch(
        self, source: grpc.aio.Channel, pieces: Sequence[Piece], patience: float | None = None
    ) -> None:
        """Gets these pieces from one source. Raises TimeoutError after `patience` silent seconds."""
        bases = [self._base_at.get(place_of(piece)) for piece in pieces]
        call = PiecesStream(source, self.version, pieces, bases, patience)
        patching = []
        try:
            for piece, base in zip(pieces, bases, strict=True):
                received = await call.read_piece(piece, self._dtype)
                if isinstance(received, np.ndarray):
                    self.whole_bytes += received.nbytes
                    self.held.add_array(piece.checksum, received)
                    continue
                if base is None or not received or received[0].base != base:
                    raise BadWeights(f"a difference of {piece.tensor} is from another base")
                history = [*self._base.histories[base], *received]
                self.held.add_history(piece.checksum, history, self._base.arrays[base].nbytes)
                patching.append(asyncio.create_task(self._patch(piece, base, received)))
            await asyncio.gather(*patching)
        finally:
            call.cancel()
            for task in patching:
                task.cancel()
            await asyncio.gather(*patching, return_exceptions=True)

    async def _patch(self, piece: Piece, base: int, steps: Sequence[Difference]) -> None:
        array = await in_thread(_patched, piece, self._base.arrays[base], steps)
        self.held.add_array(piece.checksum, array)

    async def tensors(self) -> AsyncGenerator[tuple[str, np.ndarray], None]:
        """Yields each whole tensor as soon as its pieces are there, while `fetch` goes on."""
        for name, pieces in by_tensor(self.manifest).items():
            arrays = [await self.held.until(piece.checksum, self.held.arrays) for piece in pieces]
            yield name, await assemble(pieces, arrays)


class PiecesStream:
    """The client's end of one `FetchPieces` call. Read its pieces in the order of the request."""

    def __init__(
        self,
        source: grpc.aio.Channel,
        version: int,
        pieces: Sequence[Piece],
        bases: Sequence[int | None] = (),
        patience: float | None = None,
    ) -> None:
        wanted = [
            FetchPiecesRequest.Wanted(checksum=piece.checksum, base=base)
            for piece, base in itertools.zip_longest(pieces, bases)
        ]
        request = FetchPiecesRequest(version=version, pieces=wanted)
        self._call = PiecesServiceStub(source).FetchPieces(request)
        self._patience = patience

    async def read_piece(self, piece: Piece, dtype: np.dtype) -> np.ndarray | list[Difference]:
        """Either the piece's flat array, which has been checked, or its differences."""
        response = await self._read()
        if response.HasField("differences"):
            return list(response.differences.steps)
        array = aligned_empty(math.prod(piece.shape), dtype)
        rest, digest = bytes_of(array), xxhash.xxh3_64()
        while True:
            chunk = response.chunk
            if not 0 < len(chunk) <= len(rest):
                raise BadWeights(f"a piece of {piece.tensor} does not have {array.nbytes} bytes")
            digest.update(chunk)
            rest[: len(chunk)] = np.frombuffer(chunk, np.uint8)
            if not len(rest := rest[len(chunk) :]):
                break
            response = await self._read()
        if digest.intdigest() != piece.checksum:
            raise BadWeights(f"a piece of {piece.tensor} has a wrong checksum")
        return array

    async def _read(self) -> FetchPiecesResponse:
        async with asyncio.timeout(self._patience):
            response = await self._call.read()
        if response is grpc.aio.EOF:
            raise BadWeights("the stream ended early")
        return response

    def cancel(self) -> None:
        self._call.cancel()


def _patched(piece: Piece, base: np.ndarray, steps: Sequence[Difference]) -> np.ndarray:
    # The engine and other samplers may still be reading the base.
    array = aligned_empty(base.size, base.dtype)
    bytes_of(array)[:] = bytes_of(base)
    try:
        for step in steps:
            apply_patches(array, step.patches)
    except ValueError as error:
        raise BadWeights(f"a piece of {piece.tensor}: {error}") from error
    if checksum_of(array) != piece.checksum:
        raise BadWeights(f"a piece of {piece.tensor} has a wrong checksum")
    return array
