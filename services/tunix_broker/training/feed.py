"""Turns the log into the stream of micro-batches that one trainer needs next.

The feed reads only the log, so a step in progress and a step sent again after a restart take the
same path. A layout is logged before it is sent, and a logged layout is sent again as it was.
"""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import pstdev

from tunix_broker.store.records import BatchLayout, SegmentKey
from tunix_broker.store.run_store import RunStore
from tunix_broker.training.balancing import balance
from tunix_broker.training.packing import (
    TrainingSegment,
    build_micro_batch,
    choose_layout,
    offers_enough,
    segments_of,
    tie,
)
from tunix_broker.training.routes import with_routes
from tunix_common.algorithms.registry import algorithm_of
from tunix_common.config import RunConfig
from tunix_common.models.routes import RouteFormat
from tunix_common.protos.broker_pb2 import Bucket, CloseStep, RowCosts, Save, Stop, TrainResponse
from tunix_common.rpc.routes import in_messages

# One for the trainer to compute and one waiting, so that it never waits for the network.
_MAX_UNANSWERED = 2

_log = logging.getLogger(__name__)


def narrowest_groups(store: RunStore, step: int, kept_share: float) -> list[int]:
    """The step's groups that `train.keep_widest` leaves out. Of two alike, the older is kept."""
    rewards: dict[int, list[float]] = {}
    for episode in store.reports.trained_episodes(step):
        rewards.setdefault(episode["group_id"], []).append(episode["reward"])
    widest_first = sorted(rewards, key=lambda group: (-pstdev(rewards[group]), group))
    return widest_first[max(round(kept_share * len(rewards)), 1) :]


class Feed:
    """Gives the micro-batches of each step after `version`, and after them the step's close."""

    def __init__(
        self,
        config: RunConfig,
        store: RunStore,
        version: int,
        buckets: Sequence[Bucket],
        costs: RowCosts | None = None,
        routes: RouteFormat | None = None,
    ) -> None:
        self._routes = routes
        self._config = config
        self._store = store
        self._buckets = list(buckets)
        self._costs = costs or RowCosts()
        self._places = {e.name: place for place, e in enumerate(config.environments)}
        self._algorithm = algorithm_of(config.train)
        self._begin(version + 1)

    def _begin(self, step: int) -> None:
        self.step = step
        """The step that the next message belongs to."""
        self._groups: set[int] = set()
        """The step's groups that have been read from the store."""
        self._pending: dict[SegmentKey, TrainingSegment] = {}
        """Their segments that have not been sent yet."""
        self._held_back: int | None = None
        """How many groups were loaded when a micro-batch was last found not to be full."""
        self._logged = deque(self._store.layouts(step))
        # A trainer with other buckets cannot take the logged layouts, so the step is packed anew.
        if any(layout.bucket not in self._buckets for layout in self._logged):
            self._store.forget_layouts(step)
            self._logged.clear()

    def next(self, *, only_full: bool = False) -> TrainResponse | None:
        """The next micro-batch or the step's close, or None if nothing is ready.

        With `only_full`, a micro-batch that later groups could still make fuller is held back.
        """
        if self._logged:
            layout = self._logged.popleft()
            for group in sorted({key.group for keys in layout.rows for key in keys} - self._groups):
                self._load(group)
            return self._send(layout, is_new=False)
        denominator = self._store.denominator(self.step)
        # Which groups have the widest spread is known only once the step has them all.
        if denominator is None and self._config.train.keep_widest < 1:
            return None
        self._load_joined_groups()
        if self._pending:
            may_wait = only_full and denominator is None
            if may_wait and self._held_back == len(self._groups):
                return None
            pending = list(self._pending.values())
            final, min_length = denominator is not None, self._costs.min_length
            layout = choose_layout(pending, self._buckets, final=final, min_length=min_length)
            if may_wait and sum(map(len, layout.rows)) == len(pending):
                self._held_back = len(self._groups)
                return None
            if self._costs.tile:
                layout = balance(layout, self._pending, self._costs.tile)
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
        environment = self._places.get(self._store.environment_of(group), -1)
        segments, stored = [], []
        for id, advantage in self._store.advantages(group).items():
            if self._algorithm.has_gradient(advantage):
                episode = self._store.episode(id)
                own = segments_of(episode, advantage, self._algorithm, environment)
                segments += own
                if self._routes:
                    stored += [episode.segments[segment.key.segment] for segment in own]
        if self._routes:
            segments = with_routes(segments, stored, self._routes.token_bytes)
        for _, of_episode in itertools.groupby(segments, key=lambda segment: segment.episode):
            self._pending |= {segment.key: segment for segment in self._tied(list(of_episode))}

    def _tied(self, segments: list[TrainingSegment]) -> list[TrainingSegment]:
        """One episode's segments, tied together if the loss needs that."""
        if len(segments) < 2 or not self._algorithm.needs_whole_episodes:
            return segments
        if tied := tie(segments, self._buckets[-1]):
            return tied
        _log.warning(
            "episode %d of group %d does not fit one micro-batch, so each of its %d segments has a "
            "ratio of its own. A longer row in train.buckets would hold it",
            segments[0].key.episode,
            segments[0].key.group,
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


@dataclass(eq=False)
class TrainerLink:
    """The stream of the run's trainer, which is sent its feed no faster than it answers."""

    feed: Feed
    send: Callable[[TrainResponse], None]
    close: Callable[[], None]
    """Ends the stream, when a later one takes its place."""
    shares_devices: bool = False
    """Whether a sampler has the use of the trainer's devices while the trainer waits."""
    unanswered: int = 0
    """Micro-batches and closes that the trainer has not reported done."""
    silent_seconds: float = 0
    """For how long it has held some of them, and reported none."""
    _told_to_save: bool = False
    _told_to_stop: bool = False

    def send_steps(self, up_to: float) -> None:
        while self.unanswered < _MAX_UNANSWERED and self.feed.step <= up_to:
            # While the devices have work, it costs nothing to wait for a fuller micro-batch.
            message = self.feed.next(only_full=self.unanswered > 0 or self.shares_devices)
            if message is None:
                return
            self.unanswered += 1
            for part in in_messages(message):
                self.send(part)

    def ask_to_save(self, step: int) -> None:
        """Asks once for a checkpoint, after the trainer has been sent all of this step."""
        if self.feed.step > step and not self._told_to_save:
            self._told_to_save = True
            self.send(TrainResponse(save=Save()))

    def stop(self) -> None:
        if not self._told_to_stop:
            self._told_to_stop = True
            self.send(TrainResponse(stop=Stop()))
