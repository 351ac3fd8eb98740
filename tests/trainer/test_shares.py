"""Which of a trainer's hosts serves which shard. The devices are stand-ins: four hosts of two."""

from collections import Counter, namedtuple
from types import SimpleNamespace

import pytest

from tunix_trainer.weights.share import own_shards

Device = namedtuple("Device", "id process_index")
DEVICES = [Device(number, number // 2) for number in range(8)]


def array_on(host, shards):
    index = {d: (slice(d.id % shards, d.id % shards + 1),) for d in DEVICES}
    return SimpleNamespace(
        shape=(shards,),
        nbytes=64,
        sharding=SimpleNamespace(devices_indices_map=lambda shape: index),
        addressable_shards=[
            SimpleNamespace(device=d, index=index[d]) for d in DEVICES if d.process_index == host
        ],
    )


@pytest.mark.parametrize("shards", [8, 4, 2, 1])
def test_each_shard_is_served_once_and_every_host_serves_a_quarter(shards):
    served = [own_shards({name: array_on(host, shards) for name in "abcd"}) for host in range(4)]
    assert [len(own) for own in served] == [shards] * 4
    places = Counter((name, shard.index[0].start) for own in served for name, shard in own)
    assert places == {(name, start): 1 for name in "abcd" for start in range(shards)}
