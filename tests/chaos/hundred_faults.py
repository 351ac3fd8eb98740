"""The long chaos run. pytest collects it only when it is named, as `make test-chaos-long` does."""

import random

import pytest

from tests.chaos.cluster import Cluster
from tests.chaos.faults import BAD_TASKS, SEED, SERVICES, survive

pytestmark = [pytest.mark.slow, pytest.mark.timeout(5400)]


def test_a_hundred_faults(tiny_model, tmp_path):
    draw = random.Random(SEED)
    faults = [
        (service, fault) for service in SERVICES for fault in ("kill", "freeze", "scale", "stick")
    ]
    faults += [("trainer", "stall"), *(("task", deed) for deed in BAD_TASKS)]
    faults += draw.choices(faults, k=100 - len(faults))
    draw.shuffle(faults)
    sampler = {"replicas": 3, "differences": "always"}
    cluster = Cluster(
        tmp_path, tiny_model, hosts=2, rollout={"replicas": 2}, sampler=sampler, train={"hosts": 2}
    )
    transfers = [("trainer", "trainer"), ("trainer", "sampler"), ("sampler", "sampler")] * 2
    survive(cluster, [faults[start : start + 4] for start in range(0, len(faults), 4)], transfers)
