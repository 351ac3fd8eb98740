"""One trainer host's share of each version: its own devices' shards, cut into pieces and served.

Every host does this by itself, while the next step runs. No collective is involved, and no host of
several ever holds the whole model.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.tensors import tensor_places
from tunix_common.protos.weights_pb2 import Difference, Piece
from tunix_common.telemetry import recorder
from tunix_common.weights.differences import make_patches, share_changed
from tunix_common.weights.pieces import (
    MAX_PIECE_BYTES,
    HeldPieces,
    Place,
    checksum_of,
    in_thread,
    place_of,
)
from tunix_common.weights.transfer import PieceServer

# Past this share of changed elements, coding a difference costs more time than sending it saves.
_MOST_CHANGED = 0.25


def uses_differences(config: RunConfig, precision: str) -> bool:
    # In float32 a step changes nearly every weight, so a sampler would keep a base for nothing.
    choice = config.sampler.differences
    return choice == "always" or (choice == "auto" and precision == "bfloat16")


class HostShare:
    """Copies this host's part of each snapshot off the devices, and holds it for samplers."""

    def __init__(self, config: RunConfig, model: ModelConfig) -> None:
        self.server = PieceServer()
        self._config = config
        self._model = model
        self._last = HeldPieces(())
        self._last_at: dict[Place, int] = {}
        """The checksum of each piece of the last version, which is the next one's base."""

    async def publish(self, version: int, snapshot: Mapping[str, jax.Array]) -> list[Piece]:
        """Returns this host's pieces, once it serves them. Call it for one version at a time."""
        with recorder.span("weights_gather", f"version {version}"):
            shards = own_shards(snapshot)
            by_shard = await asyncio.gather(*(self._pieces_of(*shard) for shard in shards))
        made = [piece for pieces in by_shard for piece in pieces]
        held = HeldPieces(piece.checksum for piece, _, _ in made)
        for piece, array, history in made:
            held.add_history(piece.checksum, history, array.nbytes)
            held.add_array(piece.checksum, array)
        self._last = self.server.versions[version] = held
        self._last_at = {place_of(piece): piece.checksum for piece, _, _ in made}
        return [piece for piece, _, _ in made]

    def keep(self, versions: Collection[int]) -> None:
        """Drops the versions that are older than the newest of these, and are not among them."""
        for version in list(self.server.versions):
            if version < max(versions) and version not in versions:
                del self.server.versions[version]

    async def _pieces_of(
        self, param: str, shard: jax.Shard
    ) -> list[tuple[Piece, np.ndarray, list[Difference]]]:
        array = await in_thread(copy_to_host, shard)
        start = [part.start or 0 for part in shard.index]
        places = tensor_places(param, self._model)
        names = list(places)
        if places[names[0]] is None:
            boxes = [(names[0], start, array)]
        else:
            boxes = [(names[start[0] + n], start[1:], layer) for n, layer in enumerate(array)]
        cut = [piece for box in boxes for piece in _cut(*box)]
        return await asyncio.gather(*(in_thread(self._describe, *piece) for piece in cut))

    def _describe(
        self, piece: Piece, array: np.ndarray
    ) -> tuple[Piece, np.ndarray, list[Difference]]:
        """Fills in the piece's checksum. Returns it with its flat array and its history."""
        array = np.ascontiguousarray(array).reshape(-1)
        piece.checksum = checksum_of(array)
        base = self._last_at.get(place_of(piece))
        if base is None or not uses_differences(self._config, array.dtype.name):
            return piece, array, []
        old, history = self._last.arrays[base], list(self._last.histories[base])
        if base == piece.checksum:
            return piece, array, history
        if self._config.sampler.differences == "auto" and share_changed(old, array) > _MOST_CHANGED:
            return piece, array, []
        return piece, array, [*history, Difference(base=base, patches=make_patches(old, array))]


def own_shards(snapshot: Mapping[str, jax.Array]) -> list[tuple[str, jax.Shard]]:
    """The shards that this host serves, each with its parameter's name.

    A shard that several hosts have goes to the one with the fewest bytes so far. All hosts come to the
    same answer on their own.
    """
    loads: Counter[int] = Counter()
    own = []
    for name, array in sorted(snapshot.items()):
        holders: dict[tuple[int | None, ...], list[Any]] = defaultdict(list)
        indices: Mapping[Any, Any] = array.sharding.devices_indices_map(array.shape)
        for device in sorted(indices, key=lambda device: device.id):
            holders[tuple(part.start for part in indices[device])].append(device)
        local = {shard.device: shard for shard in array.addressable_shards}
        for devices in holders.values():
            device = min(devices, key=lambda device: loads[device.process_index])
            loads[device.process_index] += array.nbytes // len(holders)
            if device in local:
                own.append((name, local[device]))
    return own


def copy_to_host(shard: jax.Shard) -> np.ndarray:
    return np.asarray(shard.data)


def _cut(tensor: str, start: list[int], array: np.ndarray) -> Iterator[tuple[Piece, np.ndarray]]:
    """Cuts a box along its first axis, into pieces of at most MAX_PIECE_BYTES."""
    rows = max(MAX_PIECE_BYTES // (array.nbytes // len(array)), 1)
    for first in range(0, len(array), rows):
        part = array[first : first + rows]
        yield Piece(tensor=tensor, start=[start[0] + first, *start[1:]], shape=part.shape), part
