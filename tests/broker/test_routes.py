"""Each token is trained with a route through the experts that does not depend on packing."""

import numpy as np
import pytest

from tests.support.broker import HandBroker
from tests.support.episodes import make_episode, make_segment
from tests.support.families import write_family
from tests.support.runs import make_config
from tunix_broker.protocol.validation import find_fault
from tunix_broker.scheduling import dispatcher
from tunix_common.models.routes import RouteFormat
from tunix_common.protos.broker_pb2 import Bucket, MicroBatch, TrainResponse
from tunix_common.rpc import routes as transport
from tunix_common.rpc.arrays import unpack_ints

FORMAT = RouteFormat(layers=2, per_token=2, experts=8)
UNKNOWN = -1


def routed(tokens, experts, start=0):
    """Its last token is sampled. In both layers, a token goes to that expert and to the last."""
    segment = make_segment(tokens, [False] * (len(tokens) - 1) + [True])
    routes = [[[expert, 7 if expert >= 0 else UNKNOWN]] * 2 for expert in experts]
    segment.routes, segment.routes_start = FORMAT.pack(np.array(routes).reshape(-1, 2, 2)), start
    return segment


GROUPS = [
    [
        [routed([1, 2, 3, 7], [0, UNKNOWN, 0])],
        [routed([1, 2, 4, 5, 8], [1, 1, 1, 1]), routed([1, 2, 4, 6, 9], [2], start=3)],
    ],
    [[routed([1, 2, 3, 10], [0, 3, 3])], [routed([1, 2, 9, 6], [])]],
]
# By each segment's target.
EXPECTED = {7: [0, 1, 0], 8: [0, 1, 1, 1], 9: [0, 1, 1, 2], 10: [0, 3, 3], 6: [0, 3, UNKNOWN]}


@pytest.mark.parametrize(("rows", "length", "tokens"), [(1, 32, 9), (2, 6, None), (1, 5, None)])
def test_a_shared_token_has_the_first_route_that_its_group_knows(tmp_path, rows, length, tokens):
    config = make_config(
        tmp_path,
        write_family(tmp_path / "model", "qwen3_moe"),
        rollout={"group_size": 2},
        pipeline={"groups_per_step": 2},
    )
    # Shorter than a run file allows, so that few segments fill a row.
    short = config.rollout.model_copy(update={"max_episode_tokens": 5})
    config = config.model_copy(update={"rollout": short})
    broker = HandBroker(config, [Bucket(rows=rows, length=length, targets=32)], shares_devices=True)
    for group, episodes in enumerate(GROUPS):
        for index in (1, 0):
            broker.submit(make_episode(group, index, index, episodes[index]))
    batches, _ = broker.take()
    broker.store.close()

    found = {}
    for batch in batches:
        ends = unpack_ints(batch.subtree_end).reshape(rows, length)
        experts = FORMAT.signed(FORMAT.unpack(batch.routes))[:, 0, 0].reshape(rows, length)
        for source, target in zip(*map(unpack_ints, (batch.sources, batch.targets)), strict=True):
            row, last = divmod(source, length)
            found[target] = [experts[row, n] for n in range(last + 1) if ends[row, n] > last]
    assert found == EXPECTED
    if tokens:
        # The groups agree on the first token's route, and share that one only.
        (batch,) = batches
        assert np.count_nonzero(unpack_ints(batch.tokens)) == tokens


@pytest.mark.parametrize(
    ("size", "start", "fits"),
    [(12, 0, True), (0, 3, True), (7, 0, False), (12, 1, False), (4, -1, False)],
)
def test_routes_that_do_not_fit_their_segment_are_refused(size, start, fits):
    episode = make_episode(0, 0, 1.0)
    episode.segments[0].routes, episode.segments[0].routes_start = bytes(size), start
    assert (find_fault(episode, range(1), 11, 8, FORMAT) is None) == fits


@pytest.mark.parametrize(
    ("experts", "per_token", "size"), [(128, 8, 8), (256, 8, 8), (256, 1, 2), (512, 10, 20)]
)
def test_a_route_takes_a_byte_for_each_expert_where_that_will_do(experts, per_token, size):
    stored = RouteFormat(1, per_token, experts)
    routes = np.array([range(per_token), range(experts - per_token, experts), [-1] * per_token])
    packed = stored.pack(routes[:, None, ::-1])
    assert len(packed) == 3 * size == 3 * stored.token_bytes
    np.testing.assert_array_equal(stored.signed(stored.unpack(packed))[:, 0], routes)


def test_an_expert_that_the_model_lacks_counts_as_not_known():
    assert FORMAT.signed(FORMAT.unpack(bytes([1, 8, 1, 7]))).tolist() == [[[-1, -1], [1, 7]]]


def test_large_routes_travel_in_pieces(monkeypatch):
    monkeypatch.setattr(transport, "_PIECE_BYTES", 4)
    pieces = transport.RoutePieces()
    for routes, messages in [(b"0123456789", 4), (b"0123", 1), (b"", 1)]:
        batch = MicroBatch(step=3, routes=routes)
        sent = list(transport.in_messages(TrainResponse(micro_batch=batch)))
        *early, last = map(pieces.completed, sent)
        assert early == [None] * (messages - 1) and last.micro_batch == batch


def test_routes_stay_in_the_log_while_their_group_is_judged(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_EPISODE_BYTES", 3000)
    config = make_config(
        tmp_path,
        write_family(tmp_path / "model", "qwen3_moe"),
        environment={"judge": "judge.py:rank"},
        rollout={"group_size": 2},
        pipeline={"groups_per_step": 1},
    )
    broker = HandBroker(config)
    for index in range(2):
        broker.submit(make_episode(0, index, 0, [routed([1] * 99 + [7 + index], [3] * 99)]))
    assert broker.store.graded_bytes(0) > 3000
    assert [e.segments[0].routes for e in broker.leases[0].scoring.episodes] == [b"", b""]
    broker.score(0, rewards=[0, 1])
    (batch,), _ = broker.take()
    broker.store.close()
    assert FORMAT.unpack(batch.routes)[:99, 0, 0].tolist() == [3] * 99
