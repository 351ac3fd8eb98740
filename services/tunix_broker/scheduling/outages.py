"""Times how long each service has been absent, and decides when the run has waited enough."""

import logging
from collections.abc import Collection

from tunix_broker.scheduling.leases import Leases
from tunix_common.config import RunConfig

_log = logging.getLogger(__name__)


class Outages:
    """Applies `faults.outage_limit` and `faults.on_outage` to the services that have no replica up."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._environments = {e.name: f"environment `{e.name}`" for e in config.environments}
        self.seconds: dict[str, float] = {}
        """For each service that is absent, how long the run has waited for it."""
        self.skipped: set[str] = set()
        """The environments that are left out until they are back."""

    def pass_time(self, seconds: float, leases: Leases, has_trainer: bool) -> None:
        workers = leases.live_workers
        self._count("trainer", not has_trainer and self._config.train.steps != 0, seconds)
        self._count("rollout worker", not workers, seconds)
        # Only the workers see the other services, so without one nothing is known of them.
        if not workers:
            return
        self._count("sampler", all(worker.no_sampler for worker in workers), seconds)
        self._count("teacher", all(worker.no_teacher for worker in workers), seconds)
        for name, service in self._environments.items():
            absent = all(name in worker.absent_environments for worker in workers) and (
                name in self.skipped
                or any(g.environment == name and g.missing for g in leases.groups.values())
            )
            self._count(service, absent, seconds)
            skip = self._config.faults.on_outage == "skip" and self._is_overdue(service)
            if skip and name not in self.skipped:
                self.skipped.add(name)
                _log.warning("%s is absent, and is skipped", service)
            elif name in self.skipped and not skip:
                self.skipped.remove(name)
                _log.warning("%s is back", service)

    def explain(self) -> str | None:
        """Says why the run cannot wait any longer, if so."""
        tolerated: Collection[str] = ()
        if len(self.skipped) < len(self._environments):
            tolerated = [self._environments[name] for name in self.skipped]
        overdue = [s for s in self.seconds if self._is_overdue(s) and s not in tolerated]
        if not overdue:
            return None
        return (
            f"No {' and no '.join(overdue)} has been up for {self._config.faults.outage_limit:g} s "
            "(faults.outage_limit). Nothing is lost: bring it back, and resume the run."
        )

    def _count(self, service: str, absent: bool, seconds: float) -> None:
        if absent:
            self.seconds[service] = self.seconds.get(service, 0) + seconds
        else:
            self.seconds.pop(service, None)

    def _is_overdue(self, service: str) -> bool:
        limit = self._config.faults.outage_limit
        return limit is not None and self.seconds.get(service, 0) > limit
