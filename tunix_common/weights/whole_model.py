"""`WeightsService.Fetch`, for a caller that wants whole tensors from one address.

Our own samplers fetch pieces, so nothing here runs unless such a caller asks. The pieces are then
streamed through, a tensor at a time: once for the checksums of whole tensors, which name the weights
in this call, and once more for each download.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable

import grpc
import numpy as np

from tunix_common.protos.weights_pb2 import FetchRequest, FetchResponse, Manifest, Tensor
from tunix_common.rpc.server import Server
from tunix_common.telemetry import recorder
from tunix_common.weights.pieces import BadWeights, checksum_of, in_thread
from tunix_common.weights.transfer import add_byte_stream, chunks_of


class WholeModel:
    """One version, as whole tensors."""

    def __init__(self, tensors: Callable[[], AsyncGenerator[tuple[str, np.ndarray], None]]) -> None:
        """`tensors` yields the same tensors in the same order at each call."""
        self._tensors = tensors
        self._manifest: Manifest | None = None
        self._describing = asyncio.Lock()

    async def checksum(self) -> int:
        manifest = await self._describe()
        return checksum_of(np.array([tensor.checksum for tensor in manifest.tensors], "<u8"))

    async def responses(self) -> AsyncIterator[bytes]:
        yield FetchResponse(manifest=await self._describe()).SerializeToString()
        async with contextlib.aclosing(self._tensors()) as tensors:
            async for _, array in tensors:
                for chunk in chunks_of(array):
                    yield chunk

    async def _describe(self) -> Manifest:
        async with self._describing, contextlib.aclosing(self._tensors()) as tensors:
            if self._manifest is None:
                described = [await _entry(name, array) async for name, array in tensors]
                self._manifest = Manifest(tensors=described)
            return self._manifest


async def _entry(name: str, array: np.ndarray) -> Tensor:
    checksum = await in_thread(checksum_of, array)
    return Tensor(name=name, dtype=array.dtype.name, shape=array.shape, checksum=checksum)


class WholeModelServer:
    """Serves `Fetch` from the versions that `held` gives. It always sends a full copy."""

    def __init__(self, held: Callable[[], Iterable[WholeModel]]) -> None:
        self._held = held

    def add_to(self, server: Server) -> None:
        add_byte_stream(server, "WeightsService", self.Fetch, FetchRequest)

    async def Fetch(
        self, request: FetchRequest, context: grpc.aio.ServicerContext
    ) -> AsyncIterator[bytes]:
        for model in list(self._held()):
            # The version may be dropped, or its owner lost, while it is being read.
            with contextlib.suppress(BadWeights, grpc.aio.AioRpcError):
                if await model.checksum() == request.checksum:
                    with recorder.span("weights_send"):
                        async for response in model.responses():
                            yield response
                    return
        await context.abort(grpc.StatusCode.NOT_FOUND, "These weights are not held here.")
