"""Decides which slot on the devices holds linear attention's state after which tokens.

Keys and values serve a sequence up to any token, but a state serves only at the token where it was
taken. It is also large: in Qwen3.5-35B-A3B, as large as the keys and values of 3,000 tokens. So each
running sequence holds one, and a few more are saved where other sequences are likely to start.
"""

from collections import OrderedDict
from dataclasses import dataclass

from tunix_sampler.engines.embedded.cache import Page, Path
from tunix_sampler.engines.embedded.cache_shape import CacheSize


@dataclass(eq=False, slots=True)
class RecurrentState:
    """The state of all linear layers after a sequence's first `length` tokens."""

    slot: int
    length: int
    holders: int
    """How many running sequences go on from it."""
    place: tuple[Page | None, tuple[int, ...]] | None = None
    """If `find` knows it: the last page before its own, and its tokens after that page."""
    is_for_one: bool = False
    """Whether it was saved for an episode's next turn, and so is probably used only once."""


class StateCache:
    """The host's index of the states. The arrays themselves are in `Runner`.

    A saved state stays until its slot is needed. The oldest go first, but one that several sequences
    start from counts as new each time.
    """

    def __init__(self, size: CacheSize) -> None:
        self._size = size
        self.clear()

    def clear(self) -> None:
        self._free = list(range(self._size.states))
        self._saved: OrderedDict[RecurrentState, None] = OrderedDict()
        self._after: dict[Page | None, dict[tuple[int, ...], RecurrentState]] = {}

    def new(self, length: int, holders: int) -> RecurrentState:
        if not self._free:
            oldest = next(state for state in self._saved if not state.holders)
            del self._saved[oldest]
            self._forget(oldest)
        return RecurrentState(self._free.pop(), length, holders)

    def offer(self, state: RecurrentState, path: Path, *, save: bool) -> None:
        """Lets other sequences find a state of this path while it is held, or with `save` for longer."""
        depth = (state.length - 1) // self._size.page_size
        parent = path.pages[depth - 1] if depth else None
        rest = tuple(path.tokens[depth * self._size.page_size : state.length])
        # If an equal one is known already, that one serves.
        known = self._after.setdefault(parent, {}).setdefault(rest, state)
        known.place = parent, rest
        if save:
            self._saved[known] = None
            self._saved.move_to_end(known)

    def find(self, path: Path, after: int, up_to: int) -> RecurrentState | None:
        """Holds the path's latest state with a length above `after` and at most `up_to`, if any."""
        page_size = self._size.page_size
        for depth in range((up_to - 1) // page_size, after // page_size - 1, -1):
            if not (offered := self._after.get(path.pages[depth - 1] if depth else None)):
                continue
            own = tuple(path.tokens[depth * page_size : min((depth + 1) * page_size, up_to)])
            fitting = [s for rest, s in offered.items() if own[: len(rest)] == rest]
            if fitting and (state := max(fitting, key=lambda s: s.length)).length > after:
                state.holders += 1
                if state in self._saved and not state.is_for_one:
                    self._saved.move_to_end(state)
                return state
        return None

    def release(self, state: RecurrentState) -> None:
        state.holders -= 1
        if not state.holders and state not in self._saved:
            self._forget(state)

    def _forget(self, state: RecurrentState) -> None:
        if state.place:
            parent, rest = state.place
            del self._after[parent][rest]
            if not self._after[parent]:
                del self._after[parent]
        self._free.append(state.slot)
