"""Decides which slot of the KV cache holds which token.

The slots form a prefix tree with one token in each, so sequences share whatever they have in
common: the system prompt, a group's task, earlier turns, and even replies that happen to agree.
"""

from collections.abc import Sequence

import numpy as np

ROOT = -1


class PrefixCache:
    """The host's index of the KV cache. The keys and values themselves are in `Runner`.

    A slot is identified by its parent slot and its token, and counts the running sequences that
    hold it. A slot that none holds stays cached until room is needed, and the least recently used
    go first.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.tokens = np.zeros(size, np.int32)
        self.computed = np.zeros(size, bool)
        """Whether a slot has keys and values at the current version. If so, its ancestors do too."""
        self._slots: dict[tuple[int, int], int] = {}  # by parent and token
        self._parents = np.zeros(size, np.int32)
        self._depths = np.zeros(size, np.int32)
        self._holders = np.zeros(size, np.int32)
        self._last_used = np.zeros(size, np.int64)
        self._clock = 0
        self._free = list(range(size))

    @property
    def held(self) -> int:
        """How many slots running sequences hold."""
        return int(np.count_nonzero(self._holders))

    def cost(self, tokens: Sequence[int]) -> int:
        """By how much `held` would grow if a sequence held these tokens."""
        slot = ROOT
        for depth, token in enumerate(tokens):
            slot = self._slots.get((slot, token), ROOT)
            if slot == ROOT or not self._holders[slot]:
                return len(tokens) - depth
        return 0

    def hold(self, parent: int, token: int) -> int:
        """Returns the slot of `token` after `parent`, which stays in place until it is released."""
        slot = self._slots.get((parent, token))
        if slot is None:
            if not self._free:
                self._evict()
            slot = self._slots[parent, token] = self._free.pop()
            self.tokens[slot], self._parents[slot], self.computed[slot] = token, parent, False
            self._depths[slot] = 0 if parent == ROOT else self._depths[parent] + 1
        self._holders[slot] += 1
        return slot

    def release(self, path: np.ndarray) -> None:
        self._clock += 1
        self._holders[path] -= 1
        self._last_used[path] = self._clock

    def _evict(self) -> None:
        idle = np.flatnonzero(self._holders == 0)
        # Least recently used first, and deepest first among equals. `release` gives a whole path
        # one timestamp, so a slot is never evicted before its descendants.
        order = np.lexsort((-self._depths[idle], self._last_used[idle]))
        for slot in idle[order[: max(self.size // 4, 1)]].tolist():
            del self._slots[int(self._parents[slot]), int(self.tokens[slot])]
            self._free.append(slot)
