"""`task_style`: converts tasks, observations and actions to the shapes that Tunix uses."""

import json
from typing import Any

import numpy as np

from tunix_common.protos.environment_pb2 import Reset


def distributed_arguments(reset: Reset) -> dict[str, int]:
    """What Tunix's distributed stack tells an environment of its place in the run."""
    return {
        "group_index": reset.pair_index,
        "num_generations": reset.group_size or 1,
        "policy_version": reset.policy_version,
    }


def batched_task(task: dict[str, Any]) -> dict[str, Any]:
    """Each value becomes an array of length 1."""
    return {key: _batch(value) for key, value in task.items()}


def batched_observation(observation: Any, task: dict[str, Any]) -> Any:
    """Restores the task's arrays in an observation, which JSON has turned into lists."""
    if not isinstance(observation, dict):
        return observation
    return {
        key: _batch(task[key]) if key in task and value == [task[key]] else value
        for key, value in observation.items()
    }


def tunix_action(action: Any) -> Any:
    """As in Tunix, None becomes an empty list, and a lone `finish` has its arguments as a dict."""
    match action:
        case None:
            return []
        case [{"function": {"name": "finish", "arguments": str(text)}} as call]:
            return [call | {"function": {"name": "finish", "arguments": _parsed(text)}}]
    return action


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _batch(value: Any) -> np.ndarray:
    try:
        batch = np.array([value])
        if batch.tolist() == [value]:
            return batch
    except ValueError:
        pass
    # NumPy refuses a ragged list, and would turn the numbers in a mixed one into text.
    batch = np.empty(1, object)
    batch[0] = value
    return batch
