"""Writes an export's README.md: what the model was trained with, and how it scored.

It is meant to be published with the model, so it names no path of the machine that trained it.
"""

import contextlib
import json
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from tunix_broker.store.episodes import read_episode
from tunix_broker.store.resuming import recorded_settings
from tunix_broker.store.run_store import RunStore
from tunix_common.errors import InputError
from tunix_common.models.hub import origin_of, split_commit

Json = Mapping[str, Any]


def write_model_card(folder: Path, settings: Json, step: int, run_dir: Path) -> None:
    """`folder` holds the export of this step, and `settings` are the run file's keys."""
    is_adapter = (folder / "adapter_config.json").exists()
    base, earlier_runs = _lineage(settings["model"])
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["tunix-platform", settings["train"]["algorithm"]],
    }
    if not Path(base).is_absolute():
        header["base_model"] = base
    before = "".join(f"in the run {_code(name)}, and then " for name in earlier_runs)
    blocks = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_code(Path(settings['run_dir']).name)} after step {step}",
        f"This is {_code(_without_path(base))}, trained by tunix-platform {before}with these settings.",
        _fenced(yaml.safe_dump(_recipe(settings), sort_keys=False), "yaml"),
        f"Load it with {_code(loader_of(is_adapter))}.",
    ]
    try:
        with contextlib.closing(RunStore(run_dir)) as store:
            blocks += _scores(store, step)
            for environment in settings["environments"]:
                blocks += _prompt_and_tools(store, environment["name"], step)
    except InputError as error:  # The log is lost, or a bucket is away.
        print(f"warning: the model card lacks prompts or scores: {error}", file=sys.stderr)
    _write_card(folder / "README.md", "\n\n".join(blocks) + "\n")


def loader_of(is_adapter: bool) -> str:
    """On another class, such as Qwen3.5's with vision, PEFT may apply nothing and only warn."""
    return "peft.AutoPeftModelForCausalLM" if is_adapter else "transformers.AutoModelForCausalLM"


def _write_card(path: Path, text: str) -> None:
    """A card ends with its own checksum. An earlier one that the user has edited is set aside."""

    def signed(body: bytes) -> bytes:
        return body + b"\n<!-- card %08x -->\n" % zlib.crc32(body)

    if path.exists() and (old := path.read_bytes()) != signed(old.rpartition(b"\n<!-- card ")[0]):
        kept = path.rename(path.with_name(f"README-{zlib.crc32(old):08x}.md"))
        print(f"warning: the README.md that you had edited is now {kept}", file=sys.stderr)
    path.write_bytes(signed(text.encode(errors="backslashreplace")))


def _lineage(model: str) -> tuple[str, list[str]]:
    """The model that the first run began from, and the names of the runs since, oldest first."""
    runs: list[Path] = []
    while (origin := origin_of(Path(model))) and origin not in runs:
        runs.insert(0, origin)
        model = recorded_settings(origin).get("model", model)
    return split_commit(model)[0], [run.name for run in runs]


def _without_path(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name


def _recipe(settings: Json) -> dict[str, Any]:
    shown = {
        "train": [
            "algorithm",
            "learning_rate",
            "lora",
            "critic_learning_rate",
            "critic_warmup_steps",
        ],
        "pipeline": ["groups_per_step"],
        "rollout": ["group_size", "temperature", "max_turns", "max_turn_tokens", "stop"],
    }
    recipe = {
        section: {key: value for key in keys if (value := settings[section].get(key))}
        for section, keys in shown.items()
    }
    if teacher := settings["train"].get("teacher"):
        recipe["train"]["teacher"] = _without_path(teacher)
    for environment in settings["environments"]:
        if judge := environment.get("judge"):
            name = judge if isinstance(judge, str) else judge["model"]
            recipe.setdefault("judges", {})[environment["name"]] = _without_path(name)
    return recipe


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
