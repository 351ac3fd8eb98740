"""Holds a task's text once in a process, however many episodes are playing it."""

import copy
import weakref
from typing import Any, ClassVar

import xxhash

from tunix_common.rpc.limits import parse_json


class SharedTask:
    """A parsed task. It is shared for as long as any episode keeps a reference to this object."""

    _in_use: ClassVar = weakref.WeakValueDictionary[bytes, "SharedTask"]()

    def __init__(self, task_json: str) -> None:
        self._task = parse_json(task_json)

    @classmethod
    def of(cls, task_json: str) -> "SharedTask":
        key = xxhash.xxh3_128_digest(task_json.encode())
        return cls._in_use.get(key) or cls._in_use.setdefault(key, cls(task_json))

    def copy(self) -> Any:
        """For one episode to change as it likes. The lists and dicts are new, and the strings not."""
        return copy.deepcopy(self._task)
