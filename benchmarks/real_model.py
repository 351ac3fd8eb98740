"""The calculator on SmolLM2 in float32, against Tunix. It needs 14 GB of memory.

Tunix takes minutes for a step, so the repeats are successive steps of one run, for both systems.
The first step, which compiles, is left out. As the model learns, more groups have equal rewards and
cost our trainer nothing, so the same early steps are compared.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.report import REPEATS, print_table, ratios, spread
from benchmarks.versus import ROOT, Steps, run_ours, run_tunix, why_no_tunix
from tunix_common.config import load_run_file
from tunix_common.models.hub import model_folder
from tunix_common.user_code.loading import load_object

EXAMPLE = ROOT / "examples/calculator"
RUN_FILE = EXAMPLE / "run.yaml"
SETTINGS = ["environments.0.eval_tasks=null", "precision=float32"]
LAST = 1 + REPEATS
NO_SKIPPING = f"train.advantage={ROOT / 'benchmarks/real_model_advantage.py'}:never_zero"
TOOL_TURN_TOKENS = 24
"""Room for a tool's answer, and the template around it."""


def measure_tunix(folder: Path) -> Steps:
    from transformers import AutoTokenizer

    config = load_run_file(RUN_FILE, SETTINGS)
    model, turn = model_folder(config.model, weights=True), config.rollout.max_turn_tokens
    tasks = [json.loads(line) for line in (EXAMPLE / "train.jsonl").read_text().splitlines()]
    agent = load_object(f"{EXAMPLE / 'calculator.py'}:CalculatorAgent")()
    opening = [{"role": "system", "content": agent.describe_tools([])}, *agent.chat_completions]
    prompts = AutoTokenizer.from_pretrained(model).apply_chat_template(
        [[*opening, {"role": "user", "content": task["question"]}] for task in tasks],
        add_generation_prompt=True,
        return_dict=False,
    )
    first = max(map(len, prompts))
    return run_tunix(
        folder,
        LAST,
        model=str(model),
        devices=2,
        pad_token="<|endoftext|>",
        environment=f"{EXAMPLE / 'calculator.py'}:CalculatorEnv",
        args={"max_steps": config.rollout.max_turns},
        tasks=tasks,
        calls_tools=True,
        opening=opening,
        group_size=config.rollout.group_size,
        groups_per_step=config.pipeline.groups_per_step,
        max_staleness=config.pipeline.max_staleness,
        learning_rate=config.train.learning_rate,
        max_turn_tokens=turn,
        prompt_lengths=[first, first + turn + TOOL_TURN_TOKENS],
        # Tunix pads every episode to this, so it holds a call and a short answer, and no more.
        response_length=2 * turn,
    )


def row(name: str, steps: Steps, tunix: Steps | None) -> list[str]:
    each = steps.each()
    rates = [step.rate for step in each]
    return [
        name,
        spread(rates),
        spread(ratios(rates, [step.rate for step in tunix.each()]), ".1f") if tunix else "",
        f"{steps.peak_bytes / 1e9:.1f}",
        spread(step.reward for step in each),
        spread(steps.values("groups_with_spread"), ".0f"),
        spread((step.busy for step in each), ".0%"),
        spread((np.percentile([one[2] for one in step.episodes], 99) for step in each), ".1f"),
        f"{steps.cores:.2f}",
        str(steps.growth("compiles")),
    ]


def main() -> None:
    if reason := why_no_tunix():
        print(f"Tunix is skipped: {reason}.\n")
    with tempfile.TemporaryDirectory() as scratch:
        tunix = None if reason else measure_tunix(Path(scratch, "tunix"))
        ours = run_ours(Path(scratch, "ours"), RUN_FILE, *SETTINGS)
        unskipped = run_ours(
            Path(scratch, "unskipped"), RUN_FILE, *SETTINGS, NO_SKIPPING, f"train.steps={LAST}"
        )
    early, end = f"steps 2 to {LAST}", len(ours.lines)
    runs = {
        f"Tunix, {early}": tunix,
        f"Ours, {early}": ours.between(2, LAST),
        f"Ours, {early}, no group skipped": unskipped,
        f"Ours, steps {end - REPEATS + 1} to {end}": ours.between(end - REPEATS + 1, end),
    }
    header = ["Run", "Episodes/s", "Against Tunix", "Peak GB", "Reward", "Groups with spread"]
    print_table(
        [*header, "Trainer busy", "Episode p99, s", "Cores", "Compiles"],
        (row(name, steps, tunix) for name, steps in runs.items() if steps),
    )
