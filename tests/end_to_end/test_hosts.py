"""A trainer of two processes, with two CPU devices each, of which each is killed once."""

import contextlib
import os
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from tests.support.families import FAMILIES
from tests.support.runs import TUNIXCTL, read_lines, stored_episodes, tunixctl, write_run_file
from tests.support.tiny import write_model
from tunix_broker.store.run_store import RunStore

pytestmark = pytest.mark.slow
STEPS, GROUPS = 6, 3
ALGORITHMS = {"grpo": {}, "ppo": {"algorithm": "ppo", "gae_lambda": 0.9, "value_clip": 0.01}}


def find_host(launcher, index):
    for child in psutil.Process(launcher.pid).children():
        if f"--host-index {index}" in " ".join(child.cmdline()):
            return child
    raise AssertionError(f"host {index} is not running")


@pytest.fixture(scope="module", params=ALGORITHMS)
def run(tiny_model, tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("hosts")
    run = SimpleNamespace(dir=folder / "run", folder=folder, mapped=set())
    gated = f"{Path(__file__).with_name('gated.py')}:GatedSpread"
    train = {"steps": STEPS, "checkpoint_every": 2, "hosts": 2, "learning_rate": 1e-4}
    run_file = write_run_file(
        folder,
        tiny_model,
        environment={"class": gated, "args": {"gates": str(folder)}},
        rollout={"group_size": 4, "max_turn_tokens": 4},
        pipeline={"groups_per_step": GROUPS, "max_staleness": 0},
        train=train | ALGORITHMS[request.param],
    )
    metrics = run.dir / "metrics.jsonl"

    def train_until(step):
        # One group of the next step ends too, so that a kill finds a partial gradient sum.
        for group in range(step * GROUPS + 1):
            (folder / str(group)).touch()
        while not metrics.exists() or metrics.read_text().count("\n") < step:
            assert launcher.poll() is None, (folder / "output").read_text()
            time.sleep(0.2)

    with (
        (folder / "output").open("w") as output,
        subprocess.Popen(
            [*TUNIXCTL, "train", run_file],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
            stdout=output,
            stderr=subprocess.STDOUT,
        ) as launcher,
    ):
        try:
            for step, host in [(3, 1), (5, 0)]:
                train_until(step)
                for maps in (find_host(launcher, index).memory_maps() for index in (0, 1)):
                    run.mapped |= {Path(mapping.path).suffix for mapping in maps}
                find_host(launcher, host).kill()
            (folder / "all").touch()
            assert launcher.wait() == 0, (folder / "output").read_text()
        finally:
            launcher.kill()
    run.metrics = read_lines(metrics)
    return run


def test_both_hosts_start_again_after_either_is_killed(run):
    for host in (0, 1):
        log = (run.dir / "logs" / f"trainer-{host}.log").read_text()
        assert log.count(f"as host {host} of 2") == 3
    assert "ready at version 4" in (run.dir / "logs" / "trainer-0.log").read_text()


def test_no_host_keeps_the_models_files_in_memory(run):
    assert ".so" in run.mapped
    assert ".safetensors" not in run.mapped


def test_the_mesh_has_the_devices_of_both_hosts(run):
    with contextlib.closing(RunStore(run.dir)) as store:
        assert {layout.bucket.rows for layout in store.layouts(STEPS)} == {4}


def test_no_episode_is_lost_or_sampled_twice(run):
    assert [line["step"] for line in run.metrics] == list(range(1, STEPS + 1))
    steps = sorted(episode["step"] for episode in stored_episodes(run.dir))
    assert steps == [step for step in range(1, STEPS + 1) for _ in range(4 * GROUPS)]


def test_samplers_get_the_weights_of_all_the_hosts(run):
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in run.metrics)


def test_the_weights_are_those_that_one_device_computes_from_the_log(run, tiny_model):
    tunixctl("export", run.dir, run.folder / "hosts")
    # Its status says whether the two are equal bit for bit, which sums in another order are not.
    replay = [*TUNIXCTL, "replay", run.dir, "--from", "0", "--output", run.folder / "single"]
    print(subprocess.run(replay, capture_output=True, text=True, check=False))
    start, hosts, single = (
        load_file(model / "model.safetensors")
        for model in (tiny_model, run.folder / "hosts", run.folder / "single")
    )
    for name in start:
        assert np.abs(single[name] - start[name]).max() > 1e-4
        np.testing.assert_allclose(hosts[name], single[name], rtol=0, atol=2e-6)


@pytest.mark.parametrize("mesh", [{"expert": 2, "context": 2}, {"context": 4}], ids=str)
def test_a_layers_experts_or_a_rows_tokens_may_lie_on_both_hosts(tmp_path, mesh):
    run_file = write_run_file(
        tmp_path,
        write_model(tmp_path / "model", **FAMILIES["qwen3_moe"]),
        rollout={"max_episode_tokens": 127},
        pipeline={"max_staleness": 0},
        train={"steps": 3, "hosts": 2, "mesh": mesh, "buckets": [127]},
    )
    tunixctl("train", run_file, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"})
    metrics = read_lines(tmp_path / "run/metrics.jsonl")
    assert len(metrics) == 3
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in metrics)
    # One device computes the same steps from the log, though its rows are not rounded up.
    replay = [*TUNIXCTL, "replay", tmp_path / "run", "--from", "0", "--output", tmp_path / "single"]
    print(subprocess.run(replay, capture_output=True, text=True, check=False))
    tunixctl("export", tmp_path / "run", tmp_path / "hosts")
    start, hosts, single = (
        load_file(tmp_path / name / "model.safetensors") for name in ("model", "hosts", "single")
    )
    apart, moved = (
        sum(np.abs(single[name] - other[name]).sum() for name in single) for other in (hosts, start)
    )
    assert apart < 0.01 * moved
