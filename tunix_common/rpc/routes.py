"""Carries a micro-batch's routes through the experts, which on a large slice outgrow one message."""

from collections.abc import Iterator

from tunix_common.protos.broker_pb2 import TrainResponse
from tunix_common.rpc.limits import MAX_MESSAGE_BYTES

_PIECE_BYTES = 32 * 2**20


def in_messages(response: TrainResponse) -> Iterator[TrainResponse]:
    """Yields the response. If it is too large, its routes are taken out, and go first in pieces."""
    routes = response.micro_batch.routes
    if len(routes) > _PIECE_BYTES or (routes and response.ByteSize() > MAX_MESSAGE_BYTES):
        response.micro_batch.ClearField("routes")
        for start in range(0, len(routes), _PIECE_BYTES):
            yield TrainResponse(routes=routes[start : start + _PIECE_BYTES])
    yield response


class RoutePieces:
    """Undoes `in_messages` for one stream."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def completed(self, response: TrainResponse) -> TrainResponse | None:
        """None for a piece, which is kept for its micro-batch."""
        if response.HasField("routes"):
            self._pieces.append(response.routes)
            return None
        if self._pieces:
            response.micro_batch.routes = b"".join(self._pieces)
            self._pieces.clear()
        return response
