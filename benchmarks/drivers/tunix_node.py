"""One node of Tunix's `dist_rl`, as `tunix_cluster.py` starts it: `tunix_node ROLE FOLDER`.

The nodes' programs are as released. Each is first given what it needs to run on a CPU, to train the
same model on the same tokens as this platform, or to be quicker:

- A file carries the weights inside Tunix's own protocol, whose one working transport is for TPUs.
- The discovery service's modules are generated, since the wheel lacks them.
- The model is Tunix's Llama, loaded from the same folder, with the folder's `rope_theta`.
- Rows are padded with -1. The trainer hides every padding id, and a model may sample any real one.
- Each step's figures are written down, and no line below a warning is logged.
- The rollout node gets what `tunix_rollout_node.py` lists.
"""

import functools
import gc
import importlib
import json
import logging
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import grpc

from benchmarks.drivers.tunix_cluster import DISCOVERY_PORT, Job, require_no_network

ROLE, FOLDER = sys.argv[1], Path(sys.argv[2])
JOB = Job.read(FOLDER)


def create_dataset(**_: Any) -> Any:
    """Tunix's hook for the tasks. It builds each environment with `env_config`."""
    import grain

    def record(group: int) -> dict[str, Any]:
        return {"prompt": "", "metadata": {"env_config": {"group": group}}}

    return grain.MapDataset.range(10**6).map(record)


def prepare_orchestrator() -> None:
    from tunix.dist_rl.launch.nodes import node_utils
    from tunix.dist_rl.orchestrator.rl_program import StandardRLProgram

    node_utils.pad_and_eos_ids = lambda tokenizer: (-1, tokenizer.eos_token_id)
    log_step = StandardRLProgram._collect_and_log_step_metrics

    def log_and_record(program: StandardRLProgram, **step: Any) -> dict[str, Any]:
        with (FOLDER / "metrics.jsonl").open("a") as file:
            print(json.dumps(step_figures(step)), file=file)
        return log_step(program, **step)

    StandardRLProgram._collect_and_log_step_metrics = log_and_record


def step_figures(step: dict[str, Any]) -> dict[str, Any]:
    """Staleness is over every sampled token, as ours is. Tunix's own counts only last turns."""
    items = [item for item in step["all_step_items"] if item.is_valid]
    episodes = [item.traj for item in items]
    tokens = [count for one in episodes for count in one["assistant_turn_lengths"]]
    versions = [version for one in episodes for version in one["policy_versions"]]
    return {
        "step": step["log_step"] + 1,
        "time": time.time(),
        "episodes": len(episodes),
        "filtered_groups": len(step["filtered_groups"]),
        "reward": fmean(one["trajectory_reward"] for one in episodes),
        "staleness_mean": step["consumed_policy_version"] - fmean(versions, tokens),
        "staleness_max": step["consumed_policy_version"] - min(versions),
        "trainer_busy": step["step_times"].policy_training_time / step["step_time_sec"],
        "turn_tokens": fmean(tokens),
        "logprob_gap": float(
            step["trainer_metrics"].scalar_metrics["sampler_trainer/logp_diff_mean"]
        ),
        "seconds": [
            (item.metadata["prompt_idx"], item.group_index, item.traj["execution_time_s"])
            for item in items
        ],
    }


def prepare_trainer() -> None:
    from tunix.dist_rl.train import peft_trainer_v2

    from benchmarks.drivers.tunix_model import WeightsFile, use_llama

    use_llama(Path(JOB.model))
    peft_trainer_v2._default_weight_sync_worker = functools.partial(WeightsFile, FOLDER)


def prepare_rollout() -> None:
    from benchmarks.drivers import tunix_rollout_node
    from benchmarks.drivers.tunix_model import use_llama

    use_llama(Path(JOB.model))
    tunix_rollout_node.install(JOB, FOLDER)


def main() -> None:
    require_no_network()
    grpc.protos_and_services("tunix/dist_rl/distributed/runtime/discovery/discovery_service.proto")
    from tunix.dist_rl.distributed.runtime import main as runtime

    node = importlib.import_module(f"tunix.dist_rl.launch.nodes.{ROLE}")
    if ROLE == "orchestrator":
        prepare_orchestrator()
        discovery = f"--discovery_port={DISCOVERY_PORT}"
    else:
        {"trainer": prepare_trainer, "rollout": prepare_rollout}[ROLE]()
        discovery = f"--discovery_addrs=localhost:{DISCOVERY_PORT}"
    logging.disable(logging.INFO)
    gc.freeze()  # Or each collection would walk all that has been imported.
    settings = f"override_config_file={FOLDER / 'tunix.yaml'}"
    runtime.main(["", f"--process_main={node.__name__}.main", discovery, settings])


if __name__ == "__main__":
    main()
