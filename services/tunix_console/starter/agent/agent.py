"""An agent written for OpenAI's API. Put your own in its place: it needs nothing from the trainer."""

import json

from openai import AsyncOpenAI

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "multiply", "parameters": NUMBERS}}]
CALL = {"name": "multiply", "arguments": '{"a": 52, "b": 37}'}
EXAMPLE = [  # So small a model never calls a tool unless it is shown how.
    {"role": "user", "content": "What is 52 times 37?"},
    {"role": "assistant", "tool_calls": [{"id": "0", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "0", "content": "1924"},
    {"role": "assistant", "content": "1924"},
]


def multiply(arguments: str) -> str:
    match json.loads(arguments):
        case {"a": int(a), "b": int(b)}:
            return str(a * b)
    return "Error: a and b must be whole numbers."


async def solve(task: dict, base_url: str, api_key: str) -> str:
    """Plays one episode. `task` is one line of train.jsonl or eval.jsonl."""
    messages = [*EXAMPLE, {"role": "user", "content": task["question"]}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        while True:
            reply = await client.chat.completions.create(
                model="any", messages=messages, tools=TOOLS
            )
            message = reply.choices[0].message
            if not message.tool_calls:
                return message.content or ""
            messages.append(message)
            for call in message.tool_calls:
                is_known = call.function.name == "multiply"
                output = multiply(call.function.arguments) if is_known else "Error: no such tool."
                messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
