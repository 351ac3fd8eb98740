"""Turns the log into the stream of micro-batches that one trainer needs next.

The feed reads only the log, so a step in progress and a step sent again after a restart take the
same path. A layout is logged before it is sent, and a logged layout is sent again as it was.
"""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from tunix_broker.store.run_store import RunStore
from tunix_broker.training.packing import (
    BatchLayout,
    SegmentKey,
    TrainingSegment,
    build_micro_batch,
    choose_layout,
    offers_enough,
    segments_of,
    tie,
)
from tunix_common.algorithms.chosen import Grading
from tunix_common.config import RunConfig
from tunix_common.protos.broker_pb2 import Bucket, CloseStep, TrainResponse
from tunix_common.protos.episode_pb2 import Episode

_log = logging.getLogger(__name__)


class Feed:
    def __init__(
        self, config: RunConfig, store: RunStore, version: int, buckets: Sequence[Bucket]
    ) -> None:
        self._config = config
        self._store = store
        self._buckets = list(buckets)
        self._places = {e.name: place for place, e in enumerate(config.environments)}
        self._grading = Grading(config.train)
        self._begin(version + 1)

    def _begin(self, step: int) -> None:
        self.step = step
        self._groups: set[int] = set()
        self._pending: dict[SegmentKey, TrainingSegment] = {}
        self._held_back: int | None = None
        """How many groups were loaded when a micro-batch was last found not to be full."""
        self._logged = deque(self._store.layouts(step))
        if any(layout.bucket not in self._buckets for layout in self._logged):
            self._store.forget_layouts(step)
            self._logged.clear()

    def next(self, *, only_full: bool = False) -> TrainResponse | None:
        """The next micro-batch or the step's close, or None if nothing is ready.

        With `only_full`, a micro-batch that later groups could still make fuller is held back.
        """
        if self._logged:
            layout = self._logged.popleft()
            for group in sorted({key[0] for keys in layout.rows for key in keys} - self._groups):
                self._load(group)
            return self._send(layout, is_new=False)
        self._load_joined_groups()
        denominator = self._store.denominator(self.step)
        if self._pending:
            may_wait = only_full and denominator is None
            if may_wait and self._held_back == len(self._groups):
                return None
            pending = list(self._pending.values())
            layout = choose_layout(pending, self._buckets, final=denominator is not None)
            if may_wait and sum(map(len, layout.rows)) == len(pending):
                self._held_back = len(self._groups)
                return None
            return self._send(layout, is_new=True)
        if denominator is None:
            return None
        close = CloseStep(step=self.step, denominator=denominator)
        self._begin(self.step + 1)
        return TrainResponse(close=close)

    def _load_joined_groups(self) -> None:
        """Reads no more than the next micro-batch needs, so memory does not grow with the step."""
        for group in self._store.groups_in(self.step):
            if group not in self._groups:
                if offers_enough(self._pending.values(), self._buckets[-1]):
                    return
                self._load(group)

    def _load(self, group: int) -> None:
        self._groups.add(group)
        name = self._store.value("SELECT environment FROM groups WHERE id = ?", group)
        place, kl = self._places.get(name, -1), self._config.train.kl > 0
        for episode, advantage in self._store.episodes_with_signal(group, kl=kl):
            for segment in self._segments_of(episode, advantage):
                self._pending[segment.key] = replace(segment, environment=place)

    def _segments_of(self, episode: Episode, advantage: float) -> list[TrainingSegment]:
        segments = segments_of(episode, advantage, self._grading.weight)
        if self._config.train.ratio == "token" or len(segments) < 2:
            return segments
        if tied := tie(segments, self._buckets[-1]):
            return tied
        _log.warning(
            "episode %d of group %d does not fit one micro-batch, so each of its %d segments has a "
            "ratio of its own. A longer row in train.buckets would hold it",
            episode.index,
            episode.group,
            len(segments),
        )
        return segments

    def _send(self, layout: BatchLayout, is_new: bool) -> TrainResponse:
        segments = {key: self._pending.pop(key) for keys in layout.rows for key in keys}
        batch, tokens = build_micro_batch(self.step, layout, segments)
        if is_new:
            unshared = sum(len(segment.tokens) for segment in segments.values())
            self._store.add_layout(self.step, layout, tokens, unshared)
        return TrainResponse(micro_batch=batch)
