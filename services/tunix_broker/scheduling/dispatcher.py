"""Takes groups from their start to their end: leases them out, stores and grades what comes back."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

from tunix_broker.scheduling.admission import Admission
from tunix_broker.scheduling.evaluations import Evaluations
from tunix_broker.scheduling.leases import Leases
from tunix_broker.scheduling.owed_tasks import OwedTasks
from tunix_broker.scheduling.scoring import apply_scores
from tunix_broker.scheduling.stop_rules import MAX_FAILED_GROUPS, FailedGroups, FilteredGroups
from tunix_broker.scheduling.suspects import Suspects
from tunix_broker.store.database import digest
from tunix_broker.store.episodes import read_episode
from tunix_broker.store.records import Group, Row
from tunix_broker.store.run_store import RunStore
from tunix_broker.tasks import Mix
from tunix_broker.tasks.inputs import Inputs
from tunix_common.algorithms.base import Algorithm
from tunix_common.config import RunConfig
from tunix_common.protos.broker_pb2 import Scores, ScoringOrder
from tunix_common.protos.episode_pb2 import Episode
from tunix_common.rpc.limits import MAX_EPISODE_BYTES, OverLimit, check_size

MAX_REFUSALS = 10
"""A group is given up once this many of its episodes were refused as malformed."""


class Dispatcher:
    """Starts groups as admission allows, and ends each when its last episode is stored.

    If a judge or a teacher is to see a group, it is first leased out once more, as `scoring`. It keeps
    its place and its due step meanwhile, so the staleness bound holds as for a slow episode.

    A training group ends as `finished`, with advantages, and then waits to join a step. One that ends
    as `failed` or `filtered` gives its place in admission to the next task.
    """

    def __init__(
        self,
        config: RunConfig,
        store: RunStore,
        inputs: Inputs,
        admission: Admission,
        algorithm: Algorithm,
    ) -> None:
        self._config = config
        self._store = store
        self._algorithm = algorithm
        self._admission = admission
        self._next_id = store.next_group_id()
        self._environments = {environment.name for environment in config.environments}
        self._judged = {e.name for e in config.environments if e.judge}
        running = store.running_groups()
        self._withdrawn = _withdrawn(running, inputs)
        for group in running:
            if group.environment not in self._environments or group.id in self._withdrawn:
                group.worker = None
        self.leases = Leases(config.pipeline.lease_timeout, running)
        self.suspects = Suspects(self.leases)
        self.owed = OwedTasks(store, running)
        self.mix = _resumed_mix(config, store, inputs)
        self.evaluations = Evaluations(config, store, inputs.eval_tasks, running)
        self.filtered = FilteredGroups(config)
        self._failures = FailedGroups()

    @property
    def tasks_left(self) -> bool:
        """Also False once too many groups were filtered, so that the run saves before it stops."""
        owed = self.owed.first(self._playable_environments)
        return (self.mix.tasks_left or owed is not None) and not self.filtered.too_many

    @property
    def _playable_environments(self) -> set[str]:
        return self._environments - self.mix.skipped

    def skip(self, environments: set[str]) -> None:
        """Leaves these environments out from now on, and ends the groups that wait for them."""
        if environments != self.mix.skipped:
            self.mix.skipped = set(environments)
            for group in self.leases.groups.values():
                if group.environment in environments and group.missing and group.worker is not None:
                    self.leases.release(group, lost=False)

    def end_hopeless_groups(self) -> None:
        losses, self.leases.losses = self.leases.losses, []
        self.suspects.weigh(losses)
        for group_id in sorted(self.leases.unleased):
            self._give_up_if_hopeless(self.leases.groups[group_id])

    def lease_out(self) -> None:
        """Gives work to every worker with room: suspects alone, or else lost groups, then new ones."""
        while (worker := self.leases.free_worker()) and (group := self._next_group()):
            if not self._give_up_if_hopeless(group):
                order = None
                if group.is_played:
                    order = self.scoring_order(group)
                    order.episodes.extend(self._episodes_to_score(group))
                self.leases.grant(group, worker, suspect=bool(self.suspects), scoring=order)
                self._store.record_lease(group)

    def scoring_order(self, group: Group) -> ScoringOrder:
        """Who is to score the group, without its episodes. An evaluation needs no teacher."""
        if self._config.is_supervised and group.evaluation is None:
            return ScoringOrder()  # A demonstration has no reward for a judge to add to.
        return ScoringOrder(
            judge=group.environment in self._judged,
            teacher=bool(self._config.teacher) and group.evaluation is None,
        )

    def _needs_scores(self, group: Group) -> bool:
        order = self.scoring_order(group)
        return order.judge or order.teacher

    def _next_group(self) -> Group | None:
        if not self.suspects and not self.leases.unleased:
            self._start_group()
        waiting = self.leases.unleased
        if self.suspects:
            waiting = waiting.intersection(self.suspects.playable())
        return self.leases.groups[min(waiting)] if waiting else None

    def _start_group(self) -> None:
        group = self.evaluations.next_group(self._next_id) or self._start_training_group()
        if group:
            self._next_id += 1
            group.missing = set(range(group.size))
            group.is_scored = self._needs_scores(group)
            self._store.add_group(group)
            self.owed.group_started(group)
            self.leases.add(group)
            self.suspects.group_started(group)

    def _start_training_group(self) -> Group | None:
        if not (self._admission.can_start and self.tasks_left):
            return None
        repeats = None
        if owed := self.owed.first(self._playable_environments):
            environment, repeats = owed
            place = repeats
        else:
            environment, place = self.mix.next()
        version, due = self._admission.start(self._next_id)
        return Group(
            self._next_id,
            environment,
            self.mix.orders[environment].task_at(place),
            seed=zlib.crc32(f"{self._config.seed} {self._next_id}".encode()) >> 1,
            size=self._config.rollout.group_size,
            version=version,
            due=due,
            place=place,
            repeats=repeats,
        )

    def _give_up_if_hopeless(self, group: Group) -> bool:
        """If the group cannot be played or scored, stores an error in place of what it lacks."""
        if group.environment not in self._environments:
            error = "its environment was taken out of the run file"
        elif group.environment in self.mix.skipped and group.missing:
            error = "its environment was absent for longer than faults.outage_limit"
        elif group.id in self._withdrawn:
            error = "its task was removed after it had been lost"
        elif group.id in self.suspects.verdicts:
            error = self.suspects.verdicts[group.id]
        elif group.refusals >= MAX_REFUSALS:
            error = f"its result was refused {group.refusals} times"
        else:
            return False
        if group.is_played:
            self._fail_scoring(group, error)
        for index in sorted(group.missing):
            episode = Episode(group=group.id, index=index, status=Episode.STATUS_ERROR, error=error)
            self.add_episode(group, episode)
        return True

    def add_episode(self, group: Group, episode: Episode) -> None:
        """Stores one of the group's missing episodes. The last ends it, or begins its scoring."""
        self._store.add_episode(episode)
        self.leases.end_episode(group, episode.index)
        if not group.is_played:
            return
        if self._needs_scores(group) and self._is_usable(group, self._store.outcomes(group.id)):
            self._begin_scoring(group)
        else:
            self._end(group)

    def _begin_scoring(self, group: Group) -> None:
        self._store.begin_scoring(group.id)
        self.leases.add(group)
        size, task = self._store.graded_bytes(group.id), len(group.task_json.encode())
        if size + task > MAX_EPISODE_BYTES:
            size = sum(episode.ByteSize() for episode in self._episodes_to_score(group))
        try:
            check_size("the group", size + task, MAX_EPISODE_BYTES)
        except OverLimit as error:
            self._fail_scoring(group, f"it cannot be sent out to be scored: {error}")

    def _episodes_to_score(self, group: Group) -> list[Episode]:
        """Without their routes through the experts, which can be most of their bytes."""
        episodes = list(self._store.graded_episodes(group.id).values())
        for episode in episodes:
            for segment in episode.segments:
                segment.ClearField("routes")
        return episodes

    def add_scores(self, group: Group, scores: Scores, episodes: Mapping[int, Episode]) -> None:
        """Stores the scores with the group's `graded_episodes`, and ends it."""
        apply_scores(scores, list(episodes.values()))
        for id, episode in episodes.items():
            self._store.replace_episode(id, episode)
        self.leases.forget(group)
        self._end(group)

    def _fail_scoring(self, group: Group, error: str) -> None:
        self.add_scores(group, Scores(error=error), self._store.graded_episodes(group.id))

    def _is_usable(self, group: Group, outcomes: Sequence[Row]) -> bool:
        """A training episode that is left alone has nothing to be compared with."""
        is_compared = group.evaluation is None and self._algorithm.compares_episodes
        graded = sum(row["reward"] is not None for row in outcomes)
        return graded >= min(group.size, 2 if is_compared else 1)

    def _end(self, group: Group) -> None:
        self.suspects.group_ended(group)
        outcomes = self._store.outcomes(group.id)
        rewards = {row["idx"]: row["reward"] for row in outcomes if row["reward"] is not None}
        usable = self._is_usable(group, outcomes)
        if usable:
            self._failures.clear(group)
        elif group.environment in self._playable_environments and group.id not in self._withdrawn:
            causes = (
                f"{row['status']}: {row['error']}" for row in outcomes if row["reward"] is None
            )
            self._failures.add(group, Counter(causes))
            self.owed.group_failed(group, newest=self._next_id - 1)

        if group.evaluation is not None:
            self._store.end_group(group.id, "evaluated", {})
            self.evaluations.group_ended(group.evaluation)
        elif usable:
            self._grade(group, rewards)
        else:
            self._store.end_group(group.id, "failed", {})
            self._admission.give_back(group.id)

    def _grade(self, group: Group, by_index: dict[int, float]) -> None:
        rewards = list(by_index.values())
        order = self.mix.orders.get(group.environment)
        # A resumed run's task file may have been edited since the group began.
        if order and group.place is not None and order.task_at(group.place) == group.task_json:
            order.record(group.place, rewards)
        episodes = []
        if self._algorithm.reads_episodes:
            graded = [row for row in self._store.outcomes(group.id) if row["idx"] in by_index]
            episodes = [read_episode(self._store, row["id"]) for row in graded]
        advantages = self._algorithm.advantages(rewards, episodes)
        if advantages is None:
            self._store.end_group(group.id, "filtered", {})
            self._admission.give_back(group.id)
            self.filtered.add(group.environment, rewards)
        else:
            self._store.end_group(
                group.id, "finished", dict(zip(by_index, advantages, strict=True))
            )
            self._admission.finish(group.id)
            self.filtered.clear()

    def stop_if_failing(self, at_least: int = MAX_FAILED_GROUPS) -> str | None:
        """If an environment's groups have all been failing, says why, and the run must stop."""
        streak = self._failures.find_streak(self.leases.groups.values(), at_least)
        if streak is None:
            return None
        self.owed.run_stopped(since=streak.first)
        return streak.explanation


def _resumed_mix(config: RunConfig, store: RunStore, inputs: Inputs) -> Mix:
    """Orders that go by success hear again how each group ended, unless its task has changed."""
    mix = Mix(config, inputs.tasks, store.groups_started(), store.next_places())
    for name, order in mix.orders.items():
        if config.environment(name).draw == "by_success":
            for place, task, rewards in store.drawn_tasks(name):
                if digest(order.task_at(place).encode()) == task:
                    order.record(place, rewards)
    return mix


def _withdrawn(running: Sequence[Group], inputs: Inputs) -> set[int]:
    """The training groups that have lost a lease, and whose tasks the user has since removed."""
    withdrawn: set[int] = set()
    for name, tasks in inputs.tasks.items():
        lost = [
            g
            for g in running
            if g.environment == name and g.due is not None and _has_lost_a_lease(g)
        ]
        if lost:
            removed = {group.task_json for group in lost}.difference(tasks)
            withdrawn.update(group.id for group in lost if group.task_json in removed)
    return withdrawn


def _has_lost_a_lease(group: Group) -> bool:
    """It takes one to play a group, and a second to score it."""
    return group.lease > (2 if group.is_played else 1)
