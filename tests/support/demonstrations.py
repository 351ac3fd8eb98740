"""Writes demonstrations for the tiny model, and the run file that trains on them."""

import json

from tests.support.runs import write_run_file


def conversation(*texts):
    """The user and the assistant take turns."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]}


def write_sft_file(folder, model, rows, others=(), train=None, **sections):
    """`others` are further environments."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "shown.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    sections.setdefault(
        "environments", [{"name": "shown", "demonstrations": "shown.jsonl"}, *others]
    )
    return write_run_file(folder, model, train={"algorithm": "sft", **(train or {})}, **sections)
