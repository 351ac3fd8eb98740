"""Pieces arrive bit for bit, whole or as differences, from any source, or are refused."""

import asyncio
import contextlib
import threading

import grpc
import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.network import bare_config, free_address, until
from tunix_common.protos.weights_pb2 import Difference, Piece, PieceManifest
from tunix_common.rpc.channels import connect
from tunix_common.rpc.server import Server
from tunix_common.weights import transfer
from tunix_common.weights.differences import apply_patches, make_patches
from tunix_common.weights.pieces import (
    BadWeights,
    HeldPieces,
    assemble,
    check_manifest,
    checksum_of,
    in_thread,
)
from tunix_common.weights.transfer import Download, PieceServer

SHAPES = {"matrix": (1100, 2000), "vector": (7,)}
# Each half of the matrix spans several chunks and several patches.
BOXES = [
    ("matrix", np.s_[0:1100, 0:1000]),
    ("matrix", np.s_[0:1100, 1000:2000]),
    ("vector", (np.s_[0:7],)),
]
SIZE = 2 * (1100 * 2000 + 7)


class Version:
    """What a trainer with one host would hold, with the differences since `before`'s first version."""

    def __init__(self, tensors, before=None):
        self.tensors, self.number = tensors, before.number + 1 if before else 1
        arrays = [tensors[name][box].reshape(-1) for name, box in BOXES]
        self.manifest = PieceManifest(dtype="bfloat16", owners=[""])
        for (name, box), array in zip(BOXES, arrays, strict=True):
            start, shape = [s.start for s in box], [s.stop - s.start for s in box]
            self.manifest.pieces.add(
                tensor=name, start=start, shape=shape, checksum=checksum_of(array)
            )
        self.checksums = [piece.checksum for piece in self.manifest.pieces]
        self.held = HeldPieces(self.checksums)
        for place, (checksum, array) in enumerate(zip(self.checksums, arrays, strict=True)):
            if before:
                base = before.checksums[place]
                step = Difference(base=base, patches=make_patches(before.held.arrays[base], array))
                self.held.add_history(checksum, [*before.held.histories[base], step], array.nbytes)
            self.held.add_array(checksum, array)


def versions(count):
    """bfloat16 copies of float32 weights, each of which moves by 1e-6 in a step."""
    random, version = np.random.default_rng(0), None
    master = {name: random.normal(0, 0.02, shape) for name, shape in SHAPES.items()}
    for _ in range(count):
        version = Version({n: a.astype(ml_dtypes.bfloat16) for n, a in master.items()}, version)
        yield version
        for array in master.values():
            array += random.choice([-1e-6, 1e-6], array.shape)


def bits(tensors):
    return {name: array.tobytes() for name, array in tensors.items()}


async def received(download):
    return bits({name: array async for name, array in download.tensors()})


@pytest.fixture
async def serve(tmp_path):
    """Returns a function that serves one version's pieces, and gives the server and a channel."""
    config = bare_config(tmp_path)
    async with contextlib.AsyncExitStack() as stack:

        async def serve(number, held):
            pieces, server = PieceServer(), Server(config, free_address())
            pieces.versions[number] = held
            pieces.add_to(server)
            await stack.enter_async_context(server.running())
            return pieces, await stack.enter_async_context(connect(config, server.address))

        yield serve


async def download_of(version, serve, base=None):
    """Returns the finished download, and the bytes that were sent."""
    server, channel = await serve(version.number, version.held)
    download = Download(version.number, version.manifest, base)
    await download.fetch(channel, download.missing)
    return download, server.sent_bytes


@given(st.sampled_from([ml_dtypes.bfloat16, np.float32]), st.integers(1, 40), st.data())
def test_patches_restore_any_bits(dtype, length, data):
    size = length * np.dtype(dtype).itemsize
    old, new = (data.draw(st.binary(min_size=size, max_size=size)) for _ in range(2))
    array = np.frombuffer(old, dtype).copy()
    apply_patches(array, make_patches(array, np.frombuffer(new, dtype)))
    assert array.tobytes() == new


async def test_jax_takes_a_download_without_copying_it(serve):
    download, _ = await download_of(*versions(1), serve)
    async for _, array in download.tensors():
        assert jax.device_put(array).unsafe_buffer_pointer() == array.ctypes.data


@pytest.mark.parametrize("behind", [1, 3])
async def test_a_difference_is_exact_and_small_even_after_skipped_versions(serve, behind):
    first, *_, last = versions(behind + 1)
    base, _ = await download_of(first, serve)
    download, sent = await download_of(last, serve, base)
    assert await received(download) == bits(last.tensors) != bits(first.tensors)
    assert await received(base) == bits(first.tensors)
    assert sent < SIZE * behind / 20 and not download.is_in_full


async def test_an_unknown_base_gets_a_full_copy(serve):
    stranger, old, new = versions(3)
    base, _ = await download_of(stranger, serve)
    download, sent = await download_of(Version(new.tensors, Version(old.tensors)), serve, base)
    assert await received(download) == bits(new.tensors)
    assert sent > SIZE - 100 and download.is_in_full


async def test_a_piece_that_has_not_changed_is_not_sent(serve):
    (old,) = versions(1)
    base, _ = await download_of(old, serve)
    download, sent = await download_of(
        Version(old.tensors | {"vector": -old.tensors["vector"]}), serve, base
    )
    assert sent < 100 and not download.missing


async def test_a_relay_passes_a_difference_on_before_it_has_applied_it(serve, monkeypatch):
    old, new = versions(2)
    (first, _), (second, _) = await download_of(old, serve), await download_of(old, serve)
    relay, last = (Download(2, new.manifest, base) for base in (first, second))
    may_patch, patch = asyncio.Event(), Download._patch

    async def held_up(download, *arguments):
        if download is relay:
            await may_patch.wait()
        await patch(download, *arguments)

    monkeypatch.setattr(Download, "_patch", held_up)
    (_, owner), (_, relaying) = await serve(2, new.held), await serve(2, relay.held)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(relay.fetch(owner, relay.missing))
        await last.fetch(relaying, last.missing)
        assert await received(last) == bits(new.tensors)
        assert relay.missing
        may_patch.set()


async def test_a_source_that_gives_up_costs_only_the_pieces_that_it_lacked(serve):
    (version,) = versions(1)
    partial = HeldPieces(version.checksums)
    partial.add_array(version.checksums[0], version.held.arrays[version.checksums[0]])
    (_, peer), (owner_server, owner) = await serve(1, partial), await serve(1, version.held)
    download = Download(1, version.manifest, None)
    fetching = asyncio.create_task(download.fetch(peer, download.missing))
    await until(lambda: download.held.arrays)
    partial.give_up()
    with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
        await fetching
    await download.fetch(owner, download.missing)
    assert await received(download) == bits(version.tensors)
    assert owner_server.sent_bytes < 0.51 * SIZE


def flip_a_bit(held, checksum, base):
    held.histories[checksum] = []
    held.arrays[checksum] = held.arrays[checksum].copy()
    held.arrays[checksum].view(np.uint16)[-1] ^= 1


def lengthen(held, checksum, base):
    held.histories[checksum] = []
    held.arrays[checksum] = np.tile(held.arrays[checksum], 2)


def with_patches(*patches):
    def damage(held, checksum, base):
        held.histories[checksum] = [Difference(base=base, patches=patches)]

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "matrix has a wrong checksum"),
        (lengthen, "matrix does not have 2200000 bytes"),
        (with_patches(b"", b""), "matrix has a wrong checksum"),
        (with_patches(b"junk" * 9, b""), "a patch"),
        (with_patches(b""), "a piece of matrix: "),
    ],
)
async def test_a_damaged_piece_is_refused(serve, damage, message):
    old, new = versions(2)
    base, _ = await download_of(old, serve)
    damage(new.held, new.checksums[0], old.checksums[0])
    with pytest.raises(BadWeights, match=message):
        await download_of(new, serve, base)


async def test_a_stream_that_ends_early_is_refused(serve, monkeypatch):
    monkeypatch.setattr(transfer, "chunks_of", lambda array: iter(()))
    with pytest.raises(BadWeights, match="ended early"):
        await download_of(*versions(1), serve)


async def test_weights_that_are_no_longer_held_are_not_found(serve):
    old, new = versions(2)
    _, channel = await serve(1, new.held)
    download = Download(1, old.manifest, None)
    with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
        await download.fetch(channel, download.missing)


BOX = st.tuples(*[st.integers(-1, 2)] * 2, *[st.integers(0, 3)] * 2)


@given(
    st.lists(BOX, min_size=1, max_size=4)
    | st.permutations([(0, 0, 1, 2), (1, 0, 1, 1), (1, 1, 1, 1)])
)
def test_a_manifest_must_cover_each_element_exactly_once(boxes):
    covered = np.zeros((8, 8), int)
    for row, column, rows, columns in boxes:
        covered[row + 1 : row + 1 + rows, column + 1 : column + 1 + columns] += 1
    covered[1:3, 1:3] -= 1
    is_exact = not covered.any() and all(min(box[2:]) for box in boxes)
    pieces = [Piece(tensor="w", start=box[:2], shape=box[2:]) for box in boxes]
    manifest = PieceManifest(dtype="float32", owners=[""], pieces=pieces)
    with contextlib.nullcontext() if is_exact else pytest.raises(BadWeights, match="make up"):
        check_manifest(manifest, {"w": (2, 2)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.pieces.pop(), "vector is missing"),
        (lambda m: m.pieces.add(tensor="more", start=[0], shape=[1]), "no tensor more"),
        (lambda m: m.MergeFrom(PieceManifest(dtype="float64")), "float64"),
        (lambda m: m.owners.pop(), "no owner"),
    ],
)
def test_a_manifest_of_another_model_is_refused(change, message):
    (version,) = versions(1)
    change(version.manifest)
    with pytest.raises(BadWeights, match=message):
        check_manifest(version.manifest, SHAPES)


async def test_a_tensor_is_assembled_while_later_patches_take_every_thread():
    patched = threading.Event()
    patches = [asyncio.ensure_future(in_thread(patched.wait)) for _ in range(64)]
    await asyncio.sleep(0)
    halves = [Piece(start=[0, column], shape=[2, 1]) for column in (0, 1)]
    try:
        async with asyncio.timeout(30):
            tensor = await assemble(halves, [np.float32([1, 3]), np.float32([2, 4])])
    finally:
        patched.set()
        await asyncio.gather(*patches)
    assert tensor.tolist() == [[1, 2], [3, 4]]
