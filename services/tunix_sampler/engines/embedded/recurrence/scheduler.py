"""Plans the steps of a model with linear attention, in which a row must start from a state.

So a row cannot go on from another row of the same step, and sequences with a common prefix move along
it together, in one row. A state is saved at three kinds of place:

- before the last token of an episode's first prompt, for the rest of its group;
- where prompts part, such as after the system prompt;
- at the end of a reply, for the episode's next turn.

A sequence whose state is gone computes its tokens again, from the latest state that it finds.
"""

import bisect
from typing import NamedTuple

import numpy as np

from tunix_sampler.engines.embedded.cache import Page, Path
from tunix_sampler.engines.embedded.cache_shape import CacheSize
from tunix_sampler.engines.embedded.recurrence.states import RecurrentState, StateCache
from tunix_sampler.engines.embedded.scheduler import Rows, Scheduler, Sequence, StepPlan


class _Stretch(NamedTuple):
    """One row of a step, and the sequences that it moves forward."""

    sequences: list[Sequence]
    source: RecurrentState | None
    start: int
    end: int
    save: bool


class RecurrentScheduler(Scheduler):
    """A `Scheduler` whose plans also name the slots of the states before and after each row."""

    def __init__(self, size: CacheSize, step_tokens: int) -> None:
        super().__init__(size, step_tokens)
        self._states = StateCache(size)
        self._held: dict[Sequence, RecurrentState] = {}
        self._later_turns: set[Sequence] = set()
        """The sequences that went on from the end of a reply."""

    def invalidate(self) -> None:
        super().invalidate()
        self._states.clear()
        self._held.clear()

    def _fill_step(self, copies: list[tuple[int, int]]) -> StepPlan:
        stretches = self._choose_stretches()
        # A step reads all its states before it writes any, so a row may write where another one reads.
        for stretch in stretches:
            for sequence in stretch.sequences:
                self._let_go(sequence)
        tokens: list[int] = []
        slots, sampling, sampled_rows = [], [], []
        for row, (sequences, source, start, end, save) in enumerate(stretches):
            path, target = sequences[0].path, self._states.new(end, holders=len(sequences))
            self.cache.mark_computed(path, start, end)
            tokens += path.tokens[start:end]
            slots.append((source.slot if source else self._size.states, target.slot))
            if save or end < len(path.tokens):
                self._states.offer(target, path, save=save)
            for sequence in sequences:
                self._held[sequence] = target
                if len(sequence.path.tokens) == end:
                    sampling.append(sequence)
                    sampled_rows.append(row)
        starts, ends = np.array([(stretch.start, stretch.end) for stretch in stretches]).T
        tables = np.array([stretch.sequences[0].path.table for stretch in stretches])
        rows = Rows(np.array(tokens), ends - starts, ends, tables, np.array(slots))
        return StepPlan(copies, rows, sampling, sampled_rows)

    def _choose_stretches(self) -> list[_Stretch]:
        """Sequences go together if they have the same state, and one page has their next token."""
        together: dict[tuple[RecurrentState | None, Page], list[Sequence]] = {}
        for sequence in self.running:
            state = self._latest_state(sequence)
            page = sequence.path.pages[(state.length if state else 0) // self._size.page_size]
            together.setdefault((state, page), []).append(sequence)
        wanted = [self._stretch(sequences, state) for (state, _), sequences in together.items()]
        stretches, room = [], self._step_tokens
        for stretch in sorted(wanted, key=lambda stretch: stretch.end - stretch.start):
            if stretch.end - stretch.start > room:
                stretch = stretch._replace(end=stretch.start + room, save=False)
            if room:
                stretches.append(stretch)
                room -= stretch.end - stretch.start
        return stretches

    def _latest_state(self, sequence: Sequence) -> RecurrentState | None:
        """It may not be ahead of the keys and values, which the layers with attention need."""
        known, state = self.cache.first_lacking(sequence.path), self._held.get(sequence)
        if state and state.length > known:
            self._let_go(sequence)
            state = None
        length = state.length if state else 0
        if length < known and (later := self._states.find(sequence.path, length, known)):
            self._let_go(sequence)
            state = self._held[sequence] = later
            if later.is_for_one:
                self._later_turns.add(sequence)
        return state

    def _stretch(self, sequences: list[Sequence], source: RecurrentState | None) -> _Stretch:
        """As far as they can go together, or up to the next place whose state is to be saved."""
        start, page_size = source.length if source else 0, self._size.page_size
        end = min(len(sequence.path.tokens) for sequence in sequences)
        if end == start + 1:
            return _Stretch(sequences, source, start, end, save=False)
        first = sequences[0].path
        stops = [len(s.request.prompt) - 1 for s in sequences if s not in self._later_turns]
        for other in sequences[1:]:
            if (parting := _common_pages(first, other.path) * page_size) < end:
                stops.append(parting)
        # An earlier sequence has come this far with the same tokens, so a later one may too.
        cached = self.cache.first_lacking(first) // page_size * page_size
        if start + page_size <= cached < end:
            stops.append(cached)
        stops = [stop for stop in stops if start < stop <= end]
        return _Stretch(sequences, source, start, min(stops, default=end), save=bool(stops))

    def _let_go(self, sequence: Sequence) -> None:
        if state := self._held.pop(sequence, None):
            self._states.release(state)

    def _retire(self, sequence: Sequence) -> None:
        if not sequence.cancelled:
            state = self._held[sequence]
            state.is_for_one = True
            self._states.offer(state, sequence.path, save=True)
        self._let_go(sequence)
        self._later_turns.discard(sequence)
        super()._retire(sequence)


def _common_pages(one: Path, other: Path) -> int:
    depths = range(min(len(one.pages), len(other.pages)))
    return bisect.bisect_left(depths, True, key=lambda d: one.pages[d] is not other.pages[d])
