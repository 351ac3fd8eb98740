"""Tracks which rollout worker holds which running group.

A group has at most one valid lease. It ends when its worker gives it up or falls silent, and what
the group still lacks then goes out again under a higher number. A group that has all its episodes
and is still here lacks its scores.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tunix_broker.store.records import Group
from tunix_common.protos.broker_pb2 import CollectResponse, Hold, Lease, ScoringOrder, WorkerStatus

Send = Callable[[CollectResponse], None]
_MAX_PATIENCE = 8


class Loss(NamedTuple):
    """A lease that ended because a service was lost while it played or scored the group."""

    group: Group
    service: Literal["rollout worker", "environment host"]


@dataclass
class WorkerState:
    """What the broker knows of one rollout worker. `send` is None while it is not connected."""

    name: str
    send: Send | None = None
    capacity: int = 0
    sampler_load: float = 1
    no_sampler: bool = False
    no_teacher: bool = False
    absent_environments: frozenset[str] = frozenset()
    silent_seconds: float = 0
    cut_off_seconds: float = 0
    """For how long it has lacked a service that another worker can reach."""
    patience: int = 1
    """Multiplies the lease timeout. It doubles whenever a worker that was given up comes back."""
    given_up: bool = False
    """Whether its leases were taken back because it was silent."""
    groups: set[int] = field(default_factory=set)
    episodes: int = 0

    @property
    def out_of_reach(self) -> set[str]:
        """The services that it cannot reach."""
        services = {f"environment {name}" for name in self.absent_environments}
        if self.no_sampler:
            services.add("sampler")
        if self.no_teacher:
            services.add("teacher")
        return services

    def waits_for_a_service(self, group: Group) -> bool:
        if group.is_played:
            # A judge is asked meanwhile, but one that kills workers does so with the teacher up too.
            return self.no_teacher
        return self.no_sampler or group.environment in self.absent_environments

    def mark_alive(self) -> None:
        if self.given_up:
            self.patience = min(2 * self.patience, _MAX_PATIENCE)
        self.silent_seconds, self.given_up = 0, False

    def update(self, status: WorkerStatus) -> None:
        self.capacity, self.sampler_load = status.capacity, status.sampler_load
        self.no_sampler, self.no_teacher = status.no_sampler, status.no_teacher
        self.absent_environments = frozenset(status.absent_environments)


class Leases:
    """The running groups, the workers, and which worker holds which group."""

    def __init__(self, timeout: float, running: Iterable[Group]) -> None:
        self._timeout = timeout
        self.groups: dict[int, Group] = {}
        self.workers: dict[str, WorkerState] = {}
        self.unleased: set[int] = set()
        self.losses: list[Loss] = []
        """Those that the dispatcher has not taken yet."""
        for group in running:
            self.add(group)

    def add(self, group: Group) -> None:
        self.groups[group.id] = group
        if group.worker is None:
            self.unleased.add(group.id)
        else:
            self._attach(group, self.workers.setdefault(group.worker, WorkerState(group.worker)))

    def connect(self, status: WorkerStatus, send: Send) -> None:
        """Takes a worker's first message, and settles which leases it holds."""
        worker = self.workers.setdefault(status.worker, WorkerState(status.worker))
        worker.send, worker.patience, worker.given_up = send, 1, False
        held = {(hold.group, hold.number) for hold in status.holds}
        valid = {(group, self.groups[group].lease) for group in worker.groups}
        for group, _ in valid - held:
            self.release(self.groups[group])
        for group, number in held - valid:
            send(CollectResponse(revoke=Hold(group=group, number=number)))

    def disconnect(self, name: str, send: Send) -> None:
        if name in self.workers and self.workers[name].send is send:
            self.workers[name].send = None

    def expire(self, seconds: float) -> None:
        """Lets time pass, and takes back the leases of workers that have been silent too long.

        A worker keeps its leases while no other is alive to take them, as it may only be slow.
        """
        for worker in self.workers.values():
            worker.silent_seconds += seconds
        for worker in [w for w in self.workers.values() if self._is_overdue(w)]:
            worker.capacity = 0
            if worker.groups and self.live_workers:
                worker.given_up = True
                self.release_all(worker)
            if worker.send is None and not worker.groups:
                del self.workers[worker.name]
        self._relieve_cut_off_workers(seconds)

    def _relieve_cut_off_workers(self, seconds: float) -> None:
        """If a worker cannot reach a service that another worker can, its groups are taken back.

        The service is up, so `faults.outage_limit` would never end their wait.
        """
        others_lack = [worker.out_of_reach for worker in self.live_workers if worker.capacity]
        for worker in self.workers.values():
            lacks = worker.out_of_reach
            cut_off = bool(lacks) and any(other < lacks for other in others_lack)
            worker.cut_off_seconds = worker.cut_off_seconds + seconds if cut_off else 0
            if worker.cut_off_seconds > self._timeout:
                self.release_all(worker, lost=False)

    @property
    def live_workers(self) -> list[WorkerState]:
        return [w for w in self.workers.values() if w.send and not self._is_overdue(w)]

    def _is_overdue(self, worker: WorkerState) -> bool:
        return worker.silent_seconds > self._timeout * worker.patience

    def free_worker(self) -> WorkerState | None:
        free = [w for w in self.workers.values() if w.send and w.episodes < w.capacity]
        free = [worker for worker in free if worker.cut_off_seconds <= self._timeout]
        return min(free, key=lambda worker: worker.episodes, default=None)

    def grant(
        self,
        group: Group,
        worker: WorkerState,
        *,
        suspect: bool,
        scoring: ScoringOrder | None = None,
    ) -> None:
        assert worker.send is not None
        self.unleased.remove(group.id)
        group.lease += 1
        self._attach(group, worker)
        lease = Lease(
            hold=Hold(group=group.id, number=group.lease),
            indices=sorted(group.missing),
            environment=group.environment,
            task_json=group.task_json,
            seed=group.seed,
            version=group.version,
            evaluation=group.evaluation is not None,
            suspect=suspect,
            scoring=scoring,
        )
        worker.send(CollectResponse(lease=lease))

    def release_all(self, worker: WorkerState, *, lost: bool = True) -> None:
        for group in list(worker.groups):
            self.release(self.groups[group], lost=lost)

    def release(self, group: Group, *, lost: bool = True) -> None:
        """Ends the group's lease. If it was `lost` with its worker, the group may be the cause."""
        assert group.worker is not None
        worker = self.workers[group.worker]
        if worker.send:
            worker.send(CollectResponse(revoke=Hold(group=group.id, number=group.lease)))
        self._detach(group)
        # A group that was only waiting for an absent service cannot have crashed its worker.
        if lost and not worker.waits_for_a_service(group):
            self.losses.append(Loss(group, "rollout worker"))
        self.unleased.add(group.id)

    def lose_host(self, worker: str, hold: Hold) -> None:
        """Takes back a lease whose episodes keep losing their environment host."""
        group = self.groups.get(hold.group)
        if group and (group.worker, group.lease) == (worker, hold.number):
            self.release(group, lost=False)
            self.losses.append(Loss(group, "environment host"))

    def end_episode(self, group: Group, index: int) -> None:
        """Forgets the group once its last episode has ended."""
        if group.missing == {index}:
            self.forget(group)
        elif group.worker is not None:
            self.workers[group.worker].episodes -= 1
        group.missing.remove(index)

    def forget(self, group: Group) -> None:
        """Its lease has been fulfilled, or it has been given up."""
        del self.groups[group.id]
        self.unleased.discard(group.id)
        if group.worker is not None:
            self._detach(group)

    @property
    def sampler_load(self) -> float:
        """The workers share the samplers, so their loads add up."""
        return sum(worker.sampler_load for worker in self.workers.values() if worker.send)

    def _attach(self, group: Group, worker: WorkerState) -> None:
        group.worker = worker.name
        worker.groups.add(group.id)
        worker.episodes += group.load

    def _detach(self, group: Group) -> None:
        worker = self.workers[str(group.worker)]
        worker.groups.remove(group.id)
        worker.episodes -= group.load
        group.worker = None
