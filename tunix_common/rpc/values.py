"""Converts actions and observations between Python values and the environment contract."""

from typing import Any

from tunix_common.protos.environment_pb2 import Outcome, Step, ToolCall, ToolCalls
from tunix_common.rpc.limits import parse_json
from tunix_common.user_code.conversion import to_json, to_text

MAX_REWARD = 1e12
"""Of one answer, in either direction, so that sums and squares of rewards stay finite."""


def encode_action(action: Any) -> Step:
    if isinstance(action, str):
        return Step(text=to_text(action))
    if isinstance(action, list) and action and all(map(_is_call, action)):
        calls = [
            ToolCall(
                id=to_text(c["id"]),
                name=to_text(c["function"]["name"]),
                arguments_json=to_text(c["function"]["arguments"]),
            )
            for c in action
        ]
        return Step(tool_calls=ToolCalls(calls=calls))
    return Step(json=to_json(action))


def decode_action(step: Step) -> Any:
    if step.HasField("tool_calls"):
        return [
            {
                "id": c.id,
                "type": "function",
                "function": {"name": c.name, "arguments": c.arguments_json},
            }
            for c in step.tool_calls.calls
        ]
    return parse_json(step.json) if step.HasField("json") else step.text


def encode_observation(observation: Any) -> Outcome:
    if isinstance(observation, str | bytes | bytearray):
        return Outcome(text=to_text(observation))
    return Outcome(json=to_json(observation))


def decode_observation(outcome: Outcome) -> Any:
    if outcome.HasField("json"):
        return parse_json(outcome.json)
    return outcome.text if outcome.HasField("text") else None


def _is_call(value: Any) -> bool:
    match value:
        case {"id": str(), "function": {"name": str(), "arguments": str()}}:
            return True
    return False
