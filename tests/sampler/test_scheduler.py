"""The embedded engine's scheduler and prefix cache, against a device that is played by a dict."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunix_sampler.engines.base import Request
from tunix_sampler.engines.embedded.cache_shape import COPIES_PER_STEP, CacheSize
from tunix_sampler.engines.embedded.recurrence.scheduler import RecurrentScheduler
from tunix_sampler.engines.embedded.scheduler import Scheduler, Sequence


class Bench:
    """In place of keys and values, a slot holds all that they depend on: the version and the prefix."""

    def __init__(self, page_size, pages, sequences=8, step_tokens=256, saved=0):
        """With `saved` states, the model has linear attention too."""
        self.page_size = page_size
        self.size = CacheSize(page_size, pages, sequences, pages, saved and sequences + saved)
        self.scheduler = (RecurrentScheduler if saved else Scheduler)(self.size, step_tokens)
        self.states = {}
        self.step_tokens = step_tokens
        self.slots = {}
        self.version = 0

    def add(self, prompt, max_tokens):
        sequence = Sequence(Request(np.array(prompt, np.int32), max_tokens, 1, frozenset(), 0))
        self.scheduler.waiting.append(sequence)
        return sequence

    def swap(self):
        self.version += 1
        self.scheduler.invalidate()

    def step(self, choose):
        """Returns how many tokens it computed. `choose` gives a sampling sequence's next token."""
        plan = self.scheduler.plan()
        if plan is None:
            return 0
        rows, places = plan.rows, range(self.page_size)
        assert 0 < len(rows.tokens) <= self.step_tokens and len(plan.copies) <= self.size.copies
        self.slots |= {
            target * self.page_size + n: self.slots.get(source * self.page_size + n)
            for source, target in plan.copies
            for n in places
        }
        # A row's earlier tokens may be another row's, so they are computed by position.
        slots, seen = rows.slots(self.page_size), {}
        for index in np.argsort(rows.positions, kind="stable"):
            row, position = rows.owners[index], rows.positions[index]
            earlier = [
                self.slots[
                    rows.tables[row, n // self.page_size] * self.page_size + n % self.page_size
                ]
                for n in range(position)
            ]
            prefix = tuple(tokens[-1] for _, tokens in earlier)
            assert earlier == [(self.version, prefix[: n + 1]) for n in range(position)]
            seen[row] = (*prefix, rows.tokens[index])
            self.slots[slots[index]] = (self.version, seen[row])
        if self.size.states:
            sources, targets = rows.states.T.tolist()
            assert len(set(targets)) == len(targets) and max(targets) < self.size.states
            self.states[self.size.states] = (self.version, ())
            for row, source in enumerate(sources):
                assert self.states[source] == (self.version, seen[row][: -rows.counts[row]])
            self.states |= {target: (self.version, seen[row]) for row, target in enumerate(targets)}
        for sequence, row in zip(plan.sampling, plan.sampled_rows, strict=True):
            assert seen[row] == (*sequence.request.prompt, *sequence.chunk.tokens)
        tokens = [choose(n) for n in range(len(plan.sampling))]
        self.scheduler.record(plan, tokens, [0] * len(tokens), self.version)
        return len(rows.tokens)

    def finish(self, choose):
        return list(iter(lambda: self.step(choose), 0))


@pytest.mark.parametrize("saved", [0, 1, 6])
@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([1, 3, 4, 8]), st.integers(0, 20), st.integers(1, 24))
def test_every_token_sees_its_own_prefix_at_the_current_version(
    saved, seed, page_size, spare, step_tokens
):
    """Two letters make for much sharing and many forks, in a cache that is always nearly full."""
    random, longest = np.random.default_rng(seed), 24
    bench = Bench(page_size, longest // page_size + spare, 6, step_tokens, saved)
    sequences = [bench.add([0], 1)]

    def letter(_):
        return int(random.random() < 0.3)

    for event in random.choice(["add", "step", "swap", "cancel"], 80, p=[0.35, 0.55, 0.05, 0.05]):
        other = random.choice(sequences)
        if event == "add":
            stem = [*other.request.prompt, *other.chunk.tokens][: random.integers(1, 16)]
            prompt = stem + [letter(n) for n in range(random.integers(4))]
            sequences.append(bench.add(prompt, int(random.integers(1, longest - len(prompt) + 1))))
        elif event == "step":
            bench.step(letter)
        elif event == "swap":
            bench.swap()
        else:
            other.cancelled = True
    bench.finish(letter)
    assert all(s.cancelled or len(s.chunk.tokens) == s.request.max_tokens for s in sequences)
    assert bench.scheduler.cache.available == bench.scheduler.cache.size.pages


def test_a_prefix_is_computed_once_within_a_group_and_across_turns():
    bench = Bench(page_size=16, pages=32)
    for _ in range(8):
        bench.add([9] * 100, 2)
    assert bench.finish(lambda n: n) == [100, 8]
    bench.add([9] * 100 + [3, 3] + [8] * 10, 2)
    assert bench.finish(lambda n: n) == [11, 1]


def test_replies_are_computed_once_for_as_long_as_they_agree():
    bench = Bench(page_size=16, pages=32)
    for _ in range(8):
        bench.add([9] * 30, 6)
    assert [bench.step(lambda n: 0) for _ in range(4)] == [30, 1, 1, 1]
    assert bench.finish(lambda n: n % 2) == [1, 2]


def test_a_group_fits_a_cache_that_holds_its_prompt_only_once():
    bench = Bench(page_size=16, pages=10 + 8)
    for _ in range(8):
        bench.add(range(160), 16)
    assert bench.finish(lambda n: n) == [160] + [8] * 15


def test_forks_beyond_a_steps_copies_compute_their_page_again():
    bench = Bench(page_size=16, pages=128, sequences=64)
    for _ in range(1 + COPIES_PER_STEP + 2):
        bench.add([9] * 5, 2)
    assert bench.finish(lambda n: n) == [5, 1 + COPIES_PER_STEP + 2 * 6]


def test_a_long_prefill_leaves_room_for_decoding():
    bench = Bench(page_size=4, pages=64, step_tokens=16)
    quick = bench.add([1], 10)
    bench.step(lambda n: 0)
    bench.add([2] * 100, 1)
    assert [bench.step(lambda n: 0) for _ in range(3)] == [16] * 3
    assert len(quick.chunk.tokens) == 4


def test_with_linear_attention_a_groups_prompt_and_earlier_turns_are_computed_once():
    bench = Bench(page_size=16, pages=64, saved=9)
    for _ in range(4):
        bench.add([9] * 100, 2)
    assert bench.finish(lambda n: n) == [99, 1, 4]
    for _ in range(4):
        bench.add([9] * 100, 2)
    assert bench.finish(lambda n: 4 + n) == [1, 4]
    for n in range(8):
        bench.add([9] * 100 + [n, n] + [8] * 10, 2)
    assert bench.finish(lambda n: 0) == [8 * 11, 8]


def test_with_linear_attention_prompts_share_their_common_pages():
    bench = Bench(page_size=16, pages=64, saved=8)
    for task in range(3):
        bench.add([9] * 70 + [task] * 10, 1)
    assert bench.finish(lambda n: 0) == [64, 3 * 15, 3]
    bench.add([9] * 70 + [3] * 10, 1)
    assert bench.finish(lambda n: 0) == [15, 1]


def test_with_linear_attention_a_common_start_is_saved_once_it_comes_again():
    bench, steps = Bench(page_size=16, pages=64, saved=8), []
    for task in range(3):
        bench.add([9] * 70 + [task] * 10, 1)
        steps.append(bench.finish(lambda n: 0))
    assert steps == [[79, 1], [64, 15, 1], [15, 1]]


def test_with_linear_attention_a_late_episode_joins_its_groups_prefill():
    bench = Bench(page_size=16, pages=64, step_tokens=32, saved=8)
    bench.add([9] * 100, 1)
    assert bench.step(lambda n: 0) == 32
    bench.add([9] * 100, 1)
    assert bench.finish(lambda n: 0) == [32, 32, 3, 1]


def test_with_linear_attention_new_weights_and_many_forks_cost_the_prompt_once():
    bench = Bench(page_size=16, pages=256, sequences=64, saved=8)
    for _ in range(64):
        bench.add([9] * 100, 4)
    assert [bench.step(lambda n: n) for _ in range(3)] == [99, 1, 64]
    bench.swap()
    assert sum(bench.finish(lambda n: 0)) == 96 + 64 * 7
