"""The calculator on SmolLM2 in float32, against Tunix. It needs 9 GB of memory.

Tunix takes minutes for a step, so the repeats are successive steps of one run, for both systems.
The first step, which compiles, is left out. As the model learns, more groups have equal rewards and
cost our trainer nothing, so the same early steps are compared. Both get the same tasks in each step,
and the same optimizer.
"""

import json
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.drivers.tunix_cluster import Job
from benchmarks.report import REPEATS, print_table, ratios, spread
from benchmarks.versus import ROOT, Steps, after_step, has_tunix, run_ours, run_tunix
from tunix_broker.tasks.order import TaskOrder
from tunix_common.config import load_run_file
from tunix_common.models.hub import model_folder
from tunix_common.user_code.loading import load_object

EXAMPLE = ROOT / "examples/calculator"
RUN_FILE = EXAMPLE / "run.yaml"
TUNIX_OPTIMIZER = ["train.max_grad_norm=1", "train.weight_decay=0.01"]
SETTINGS = ["environments.0.eval_tasks=null", "precision=float32", *TUNIX_OPTIMIZER]
LAST = 1 + REPEATS
NO_SKIPPING = f"train.advantage={ROOT / 'benchmarks/real_model_advantage.py'}:never_zero"
OURS = {
    "Ours": [],
    "Ours, no group skipped": [NO_SKIPPING],
    "Ours, `devices: shared` and `remat`": ["devices=shared", "train.remat=true"],
}
MICRO_BATCH = 2
"""Episodes, for Tunix."""


def measure_tunix(folder: Path) -> Steps:
    from transformers import AutoTokenizer

    config = load_run_file(RUN_FILE, SETTINGS)
    model, turn = model_folder(config.model, weights=True), config.rollout.max_turn_tokens
    rows = (EXAMPLE / "train.jsonl").read_text().splitlines()
    order = TaskOrder(rows, config.seed, config.environments[0].name, next_place=0)
    tasks = [json.loads(order.task_at(place)) for place in range(len(rows))]
    agent = load_object(f"{EXAMPLE / 'calculator.py'}:CalculatorAgent")()
    opening = [{"role": "system", "content": agent.describe_tools([])}, *agent.chat_completions]
    prompts = AutoTokenizer.from_pretrained(model).apply_chat_template(
        [[*opening, {"role": "user", "content": task["question"]}] for task in tasks],
        add_generation_prompt=True,
        return_dict=False,
    )
    first = max(map(len, prompts))
    # Tunix pads every episode to this, so it holds a call and a short answer, and no more.
    response = 2 * turn
    job = Job(
        model=str(model),
        environment=f"{EXAMPLE / 'calculator.py'}:CalculatorEnv",
        args={"max_steps": config.rollout.max_turns},
        tasks=tasks,
        calls_tools=True,
        opening=opening,
        turn_tokens=turn,
        prompt_lengths=[first, first + response],
        response_length=response,
        group_size=config.rollout.group_size,
        groups_per_step=config.pipeline.groups_per_step,
        micro_batch=MICRO_BATCH,
        order="prompt_arrival",
        staleness=config.pipeline.max_staleness,
        learning_rate=config.train.learning_rate,
    )
    return run_tunix(folder, job, after_step(LAST)).between(2, LAST)


def measure_ours(folder: Path, *overrides: str) -> Steps:
    """The run is stopped, as Tunix's is, so that neither writes a checkpoint."""
    settings = [*SETTINGS, "faults.drain_timeout=0", *overrides]
    return run_ours(folder, RUN_FILE, *settings, until=after_step(LAST)).between(2, LAST)


def row(name: str, steps: Steps, tunix: Steps | None) -> list[str]:
    each = steps.each()
    rates = [step.rate for step in each]
    return [
        name,
        spread(rates),
        spread(ratios(rates, [step.rate for step in tunix.each()]), ".1f") if tunix else "",
        f"{steps.peak_bytes / 1e9:.1f}",
        f"{steps.peak_bytes / tunix.peak_bytes:.2f}" if tunix else "",
        ", ".join(f"{line['reward']:.2f}" for line in steps.lines),
        f"{fmean(steps.values('turn_tokens')):.1f}",
        spread((step.busy for step in each), ".0%"),
        f"{steps.cores:.2f}",
    ]


def report(runs: dict[str, Steps]) -> None:
    header = [f"Steps 2 to {LAST}", "Episodes/s", "Against Tunix", "Peak GB", "Over Tunix's"]
    print_table(
        [*header, "Rewards from step 1", "Tokens a turn", "Trainer busy", "Cores"],
        (row(name, steps, runs.get("Tunix")) for name, steps in runs.items()),
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        runs = {"Tunix": measure_tunix(Path(scratch, "tunix"))} if has_tunix() else {}
        for place, (name, overrides) in enumerate(OURS.items()):
            runs[name] = measure_ours(Path(scratch, str(place)), *overrides)
    report(runs)
