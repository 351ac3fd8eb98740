"""Runs Tunix's `dist_rl` on this machine until it is stopped: orchestrator, trainer and rollout nodes.

Its argument is a folder that holds `job.json`. The nodes write their logs there, and `metrics.jsonl`
and `evals.jsonl` with the names that a run folder uses. `tunix_node.py` lists what they are given.

Tunix unpickles whatever reaches its ports, on every address, and its libraries call outside hosts.
So this refuses to start anywhere but in a network namespace with only loopback.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Order = Literal["prompt_arrival", "trajectory_completion"]
"""With the first, step k trains batch k, and the bound is hard. With the second, Tunix's default,
groups train as they end, and one whose last turns are older than the bound is dropped."""

DISCOVERY_PORT = 20000
FIRST_PORTS = {"trainer": 20001, "rollout": 20002}
VARIABLES = {
    "JAX_PLATFORMS": "cpu",
    "JAX_COMPILATION_CACHE_DIR": str(Path.home() / ".cache/tunix-platform/xla-of-tunix"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "DISABLE_JAX_CACHE": "1",  # This is Tunix's copy of that cache in a bucket.
    "HF_HUB_OFFLINE": "1",
    "NO_GCE_CHECK": "true",
    "OTEL_SDK_DISABLED": "true",
    "TOKENIZERS_PARALLELISM": "false",
    "WANDB_MODE": "disabled",
}


@dataclass(frozen=True, kw_only=True)
class Job:
    """What Tunix is to train, and how."""

    model: str
    """A Hugging Face folder with a Llama model."""
    environment: str
    """One of this project's environments, as `module:Class` or `file.py:Class`."""
    args: dict[str, Any]
    tasks: list[dict[str, Any]]
    eval_tasks: list[dict[str, Any]] = field(default_factory=list)
    eval_every: int = 10
    calls_tools: bool = False
    opening: list[dict[str, str]] = field(default_factory=list)
    """The messages before the first observation."""

    turn_tokens: int
    prompt_lengths: list[int]
    """A turn's prompt is padded to the first of these that holds it. An episode's, to the first."""
    response_length: int
    """The trainer pads all that follows an episode's first prompt to this, and it may be no longer."""

    group_size: int
    groups_per_step: int
    micro_batch: int
    """Episodes."""
    order: Order
    staleness: int
    learning_rate: float
    seed: int = 0
    rollout_nodes: int = 1
    survives_kills: bool = False
    """Whether to save a checkpoint at every step, as is Tunix's default, and restart nodes that end."""

    @classmethod
    def read(cls, folder: Path) -> "Job":
        return cls(**json.loads((folder / "job.json").read_text()))


def tunix_settings(job: Job, folder: Path) -> dict[str, Any]:
    """What differs from Tunix's `base_dist_config.yaml`."""
    return {
        "model_config": {"model_download_path": job.model, "mesh": {"shape": "(1,1)"}},
        "tokenizer_config": {"tokenizer_path": job.model},
        "data_module": "__main__",
        "task_name": "benchmark",
        "batch_size": job.groups_per_step,
        "env_class_path": "Environment",
        "agent_class_path": "CallingAgent" if job.calls_tools else "PlainAgent",
        "agent_kwargs": {"system_prompt": ""},
        "rollout_engine": "vanilla",
        "rollout_config": {
            "max_prompt_length": job.prompt_lengths[0],
            "total_generation_steps": job.response_length,
            "eos_tokens": str(
                json.loads(Path(job.model, "config.json").read_text())["eos_token_id"]
            ),
        },
        "agentic_grpo_config": {
            "num_generations": job.group_size,
            "beta": 0.0,
            "off_policy_steps": job.staleness,
            "trajectory_group_order": job.order,
            "max_concurrency": max(256, episodes_in_flight(job)),
        },
        "rl_training_config": {
            "max_steps": 10**6,
            # Rows are not packed, since Tunix's Llama cannot keep a row's episodes apart.
            "train_micro_batch_size": job.micro_batch,
            "metrics_logging_options": None,
            "checkpointing_options": {"save_interval_steps": int(job.survives_kills)},
            "actor_optimizer_config": {"learning_rate": job.learning_rate, "schedule_type": ""},
        },
        # `noop` runs every phase of a sync, and leaves the bytes to the two ends. Without updates in
        # flight, which are off by default, each sync would wait for every running episode.
        "weight_sync_config": {"mode": "noop", "in_flight_weight_updates": True},
        "cluster_config": {
            "target": "external",
            "run_id": "benchmark",
            "artifact_root": str(folder),
            "registry_module": "__main__",
            "rollout_replicas": job.rollout_nodes,
        },
    }


def episodes_in_flight(job: Job) -> int:
    return job.group_size * job.groups_per_step * (job.staleness + 1)


def require_no_network() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Tunix must have no network but loopback. Run it under tests/support/offline.sh.")


class Node:
    """One of Tunix's programs, as a child process."""

    def __init__(self, folder: Path, role: str, replica: int = 0) -> None:
        self.role = role
        self.log = folder / f"{role}-{replica}.log"
        self._folder = folder
        self._variables = os.environ | VARIABLES | {"DIST_RL_ROLLOUT_REPLICA": str(replica)}
        if role in FIRST_PORTS:
            self._variables["DIST_RL_WORKER_PORT"] = str(FIRST_PORTS[role] + replica)
        self.restart()

    def restart(self) -> None:
        command = [sys.executable, "-m", "benchmarks.drivers.tunix_node", self.role, self._folder]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, env=self._variables, cwd=self._folder, stdout=log, stderr=log
            )


def wait_for_an_end(nodes: list[Node]) -> Node:
    while True:
        for node in nodes:
            if node.process.poll() is not None:
                return node
        time.sleep(0.1)


def kill(nodes: list[Node]) -> None:
    for node in nodes:
        node.process.kill()
        node.process.wait()


def main(folder: Path) -> None:
    require_no_network()
    job = Job.read(folder)
    (folder / "tunix.yaml").write_text(json.dumps(tunix_settings(job, folder)))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    nodes = [Node(folder, "orchestrator"), Node(folder, "trainer")]
    nodes += [Node(folder, "rollout", replica) for replica in range(job.rollout_nodes)]
    try:
        while True:
            ended = wait_for_an_end(nodes)
            if not (job.survives_kills and (folder / "metrics.jsonl").exists()):
                logs = [f"{node.log.name}:\n{node.log.read_text()[-1200:]}" for node in nodes]
                sys.exit("\n".join([*logs, f"The {ended.role} has ended."]))
            print(f"The {ended.role} has ended, and is restarted.", flush=True)
            # Only a rollout node can join a running orchestrator. The others resume together.
            restarted = [ended] if ended.role == "rollout" else nodes
            kill(restarted)
            for node in restarted:
                node.restart()
    finally:
        kill(nodes)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
