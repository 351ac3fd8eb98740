"""Writes train.jsonl, eval.jsonl and demonstrations.jsonl. The held-out questions are in no other."""

import json
import random
from pathlib import Path

from calculator import OPERATORS

random.seed(0)
questions = [(a, sign, b) for a in range(100, 1000) for sign in OPERATORS for b in range(10, 100)]
lines = [
    json.dumps({"question": f"What is {a} {sign} {b}?", "answer": OPERATORS[sign](a, b)}) + "\n"
    for a, sign, b in random.sample(questions, 500)
]
Path(__file__).with_name("eval.jsonl").write_text("".join(lines[:100]))
Path(__file__).with_name("train.jsonl").write_text("".join(lines[100:]))


def demonstration(line):
    task = json.loads(line)
    expression = task["question"].removeprefix("What is ").removesuffix("?")
    call = {"name": "calculator", "arguments": {"expression": expression}}
    messages = [
        {"role": "user", "content": task["question"]},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": str(task["answer"])},
        {"role": "assistant", "content": str(task["answer"])},
    ]
    return json.dumps({"messages": messages, "tools": [{"name": "calculator"}]}) + "\n"


shown = map(demonstration, lines[100:112])
Path(__file__).with_name("demonstrations.jsonl").write_text("".join(shown))
