"""Writes an export's README.md: what the model was trained with, and how it scored.

It is meant to be published with the model, so it names no path of the machine that trained it.
"""

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from tunix_broker.store.episodes import read_episode
from tunix_broker.store.run_store import RunStore
from tunix_common.errors import InputError
from tunix_common.models.hub import split_commit

Json = Mapping[str, Any]


def write_model_card(folder: Path, settings: Json, step: int, run_dir: Path) -> None:
    """`folder` holds the export of this step, and `settings` are the run file's keys."""
    is_adapter = (folder / "adapter_config.json").exists()
    base = split_commit(settings["model"])[0]
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["tunix-platform", settings["train"]["algorithm"]],
    }
    if Path(base).is_absolute():
        base = Path(base).name
    else:
        header["base_model"] = base
    blocks = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_code(Path(settings['run_dir']).name)} after step {step}",
        f"This is {_code(base)}, trained by tunix-platform with these settings.",
        _fenced(yaml.safe_dump(_recipe(settings), sort_keys=False), "yaml"),
    ]
    try:
        with contextlib.closing(RunStore(run_dir)) as store:
            blocks += _scores(store, step)
            for environment in settings["environments"]:
                blocks += _prompt_and_tools(store, environment["name"], step)
    except InputError as error:  # The log is lost, or a bucket is away.
        print(f"warning: the model card lacks prompts or scores: {error}", file=sys.stderr)
    text = "\n\n".join(blocks) + "\n"
    (folder / "README.md").write_text(text, encoding="utf-8", errors="backslashreplace")


def _recipe(settings: Json) -> dict[str, Any]:
    shown = {
        "train": ["algorithm", "learning_rate", "lora"],
        "pipeline": ["groups_per_step"],
        "rollout": ["group_size", "temperature", "max_turns", "max_turn_tokens", "stop"],
    }
    return {
        section: {key: value for key in keys if (value := settings[section].get(key))}
        for section, keys in shown.items()
    }


def _scores(store: RunStore, step: int) -> Iterator[str]:
    lines = [json.loads(line) for _, line in store.reports.lines_after("evaluations", -1)]
    earlier = [line for line in lines if 0 < line["step"] <= step]
    shown = [line for line in lines if line["step"] == 0] + earlier[-1:]
    rows = [
        f"| {line['step']} | {_code(name)} | {score['episodes']} | {score['reward']:.3g} |"
        for line in shown
        for name, score in line["environments"].items()
        if score["reward"] is not None
    ]
    if not rows:
        return
    yield "## Held-out scores"
    yield "\n".join(
        ["| After step | Environment | Episodes | Mean reward |", "|---" * 4 + "|", *rows]
    )
    last = shown[-1]
    if last["step"] != step:
        yield f"Step {step} itself was not evaluated."
    elif (newest := last.get("newest_version") or step) > step:
        yield f"Training went on during that evaluation, which saw the steps up to {newest}."


def _prompt_and_tools(store: RunStore, environment: str, step: int) -> Iterator[str]:
    """From an episode of this step if there is one, since the code may have changed in mid-run."""
    found = (
        summary["id"]
        for of_step in (step, None)
        for summary in store.reports.summaries(
            step=of_step,
            split=None,
            environment=environment,
            status=None,
            order="best",
            limit=1,
            offset=0,
        )
    )
    episode = next((e for id in found if (e := read_episode(store, id))["messages"]), None)
    if episode is None:
        return
    messages = episode["messages"]
    first_reply = episode["replies"][0]["message"] if episode["replies"] else None
    yield f"## The prompt of {_code(environment)}"
    yield "One of its episodes began with these messages."
    yield _fenced(json.dumps(messages[: first_reply or 1], indent=2, ensure_ascii=False), "json")
    if tools := episode.get("tools"):
        yield "The chat template was given these tools."
        yield _fenced(json.dumps(tools, indent=2, ensure_ascii=False), "json")


def _ticks(text: str, least: int) -> str:
    """More backticks than the text has in a row, so that it cannot end its own quotation."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _fenced(text: str, language: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text.rstrip()}\n{_ticks(text, 3)}"


def _code(name: str) -> str:
    name = " ".join(name.split())
    padding = " " if "`" in name else ""
    return f"{_ticks(name, 1)}{padding}{name}{padding}{_ticks(name, 1)}"
