"""The broker's whole state, as a machine with no socket and no clock.

Events change it, and `advance` then makes every decision that has become possible. All of it can be
rebuilt from the log, which is what a start does.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from tunix_broker.metrics.steps import step_metrics
from tunix_broker.monitoring.monitor import Monitor
from tunix_broker.protocol.refusals import Refused, Superseded
from tunix_broker.scheduling.admission import Admission, AutoDepth
from tunix_broker.scheduling.dispatcher import Dispatcher
from tunix_broker.scheduling.outages import Outages
from tunix_broker.store.run_store import RunStore
from tunix_broker.tasks.inputs import Inputs
from tunix_broker.training.feed import Feed
from tunix_broker.training.fencing import Fencing
from tunix_common.config import RunConfig
from tunix_common.protos.broker_pb2 import (
    Save,
    StepApplied,
    Stop,
    TrainerHello,
    TrainRequest,
    TrainResponse,
    WatchResponse,
    Welcome,
)

_SUPERSEDED = "A later stream is now the trainer's."
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class TrainerLink:
    send: Callable[[TrainResponse | Refused], None]
    feed: Feed
    unanswered: int = 0
    """Micro-batches and closes that it has not reported done."""
    told_to_save: bool = False
    told_to_stop: bool = False


class Run:
    def __init__(self, config: RunConfig, store: RunStore, inputs: Inputs) -> None:
        self._config = config
        self._store = store
        self.max_tokens = config.rollout.max_episode_tokens
        pipeline = config.pipeline
        depth = min(1, pipeline.max_staleness) if pipeline.depth == "auto" else pipeline.depth
        self._auto = AutoDepth(pipeline.max_staleness, depth) if pipeline.depth == "auto" else None
        finished = store.groups("finished")
        self.admission = Admission(
            size=pipeline.groups_per_step,
            max_staleness=pipeline.max_staleness,
            depth=depth,
            wait_for_stragglers=pipeline.stragglers == "wait",
            last_step=config.train.steps,
            published=store.published(),
            open_step=store.open_step(),
            joined=len(store.groups_in(store.open_step())),
            due={g.id: g.due for g in store.groups("running") + finished if g.due is not None},
            finished={group.id for group in finished},
        )
        self.dispatcher = Dispatcher(config, store, inputs, self.admission)
        self.monitor = Monitor(config, store)
        self.outages = Outages(config)
        self.fencing = Fencing(config, store)
        self.trainer: TrainerLink | None = None
        self.state = WatchResponse.STATE_RUNNING
        self._reason = ""
        if self.admission.open_step == 1:
            self.dispatcher.evaluations.begin(0)

    def connect_trainer(
        self, hello: TrainerHello, send: Callable[[TrainResponse | Refused], None]
    ) -> TrainerLink:
        if not 0 <= hello.version < self.admission.open_step:
            raise Refused(
                f"The trainer holds version {hello.version}, but this run has published only "
                f"{self.admission.published}. Does it belong to another run?"
            )
        self.fencing.admit(hello)
        if self.trainer:
            self.trainer.send(Superseded(_SUPERSEDED))
        # These steps were applied, but their reports were lost with the last stream or trainer.
        reports = {applied.step: applied for applied in hello.applied}
        for step in range(self.admission.published + 1, hello.version + 1):
            self._publish(reports.get(step, StepApplied(step=step)))
        send(TrainResponse(welcome=Welcome(published=self.admission.published)))
        if hello.saved.step:
            send(TrainResponse(retain=self.fencing.record(hello.saved)))
        self.trainer = TrainerLink(
            send, Feed(self._config, self._store, hello.version, hello.buckets)
        )
        return self.trainer

    def hear_trainer(self, link: TrainerLink, request: TrainRequest) -> None:
        if link is not self.trainer:
            raise Superseded(_SUPERSEDED)
        if request.HasField("saved"):
            link.send(TrainResponse(retain=self.fencing.record(request.saved)))
            return
        link.unanswered = max(link.unanswered - 1, 0)
        if request.HasField("applied") and request.applied.step < link.feed.step:
            self._publish(request.applied)

    def disconnect_trainer(self, link: TrainerLink) -> None:
        if link is self.trainer:
            self.trainer = None

    def _publish(self, applied: StepApplied) -> None:
        step = applied.step
        if not step == self.admission.published + 1 < self.admission.open_step:
            return
        reported = {name: value for name, value in applied.metrics.items() if math.isfinite(value)}
        metrics = step_metrics(self._store, step, reported, self.admission.depth)
        self._store.publish(step, metrics | self.monitor.step_figures(applied))
        _log.info("published version %d: reward %.3f", step, metrics["reward"])
        self.admission.published = step
        self.dispatcher.evaluations.published(step)
        if self._auto:
            self._auto.published(whole_step_waits=self.admission.open_step > step + 1)

    def hear_mismatch(self, reason: str) -> None:
        """A sampler has failed its join check."""
        _log.warning("a sampler has been removed. %s", reason)
        is_new = not self._store.rows("SELECT 1 FROM episodes LIMIT 1")
        if is_new and self.state == WatchResponse.STATE_RUNNING:
            self._end(WatchResponse.STATE_FAILED, reason)

    def pass_time(self, seconds: float) -> None:
        """Accounts for the time since the last call, during which the state was as it is now."""
        leases = self.dispatcher.leases
        leases.expire(seconds)
        if self.state == WatchResponse.STATE_RUNNING:
            self.outages.pass_time(seconds, leases, has_trainer=self.trainer is not None)
        if self._auto:
            trainer_waits = self.trainer is not None and not self.trainer.unanswered
            # While the first evaluation holds step 1 open, no depth would help.
            held = self.admission.held_by_depth and 0 not in self.dispatcher.evaluations.open
            self._auto.observe(seconds, trainer_waits, held, leases.sampler_load)
            self.admission.depth = self._auto.depth

    def advance(self) -> None:
        if self.state == WatchResponse.STATE_RUNNING and (reason := self.outages.explain()):
            self._end(WatchResponse.STATE_FAILED, reason)
        if self.state == WatchResponse.STATE_RUNNING:
            self.dispatcher.skip(self.outages.skipped)
            self.dispatcher.end_hopeless_groups()
            self.dispatcher.evaluations.conclude()
            self._fill_steps()
            self._check_for_end()
        if self.state == WatchResponse.STATE_RUNNING:
            self.dispatcher.lease_out()
        if self.trainer:
            self._feed(self.trainer)

    @property
    def _is_trained(self) -> bool:
        return self.admission.is_over(self.dispatcher.tasks_left)

    def _fill_steps(self) -> None:
        admission = self.admission
        while admission.last_step is None or admission.open_step <= admission.last_step:
            while (group := admission.join_next()) is not None:
                self._store.join(group, admission.open_step)
            # The score before training must see version 0 alone.
            first_evaluation_runs = 0 in self.dispatcher.evaluations.open
            if first_evaluation_runs or not admission.can_close(self.dispatcher.tasks_left):
                return
            lengths = [row["sampled"] for row in self._store.trained_episodes(admission.open_step)]
            self._store.close_step(
                admission.open_step, self.dispatcher.grading.denominator(lengths)
            )
            admission.close()

    def _check_for_end(self) -> None:
        published = self.admission.published
        if reason := self.dispatcher.explain_failures():
            self._end(WatchResponse.STATE_FAILED, reason)
        elif self._is_trained:
            self.dispatcher.evaluations.begin(published)
            if self.dispatcher.evaluations.open:
                return
            if published == 0 and (reason := self.dispatcher.explain_failures(at_least=1)):
                self._end(WatchResponse.STATE_FAILED, reason)
            elif published == (self._store.last_checkpoint() or [0])[0]:
                if reason := self.dispatcher.filtered.explain(published):
                    self._end(WatchResponse.STATE_FAILED, reason)
                else:
                    self._end(WatchResponse.STATE_FINISHED, self._explain_shortfall())

    def _explain_shortfall(self) -> str:
        if self.outages.skipped and self.admission.published != self.admission.last_step:
            names = ", ".join(f"`{name}`" for name in sorted(self.outages.skipped))
            return f"The run ended without {names}. To play the tasks that are left, resume it."
        return ""

    def _end(self, state: "WatchResponse.State", reason: str = "") -> None:
        self.state, self._reason = state, reason
        _log.log(logging.WARNING if reason else logging.INFO, "the run has ended. %s", reason)

    def _feed(self, link: TrainerLink) -> None:
        if self.state != WatchResponse.STATE_RUNNING:
            if not link.told_to_stop:
                link.told_to_stop = True
                link.send(TrainResponse(stop=Stop()))
            return
        while link.unanswered < 2:
            if self._is_trained and link.feed.step > self.admission.published:
                if not link.told_to_save:
                    link.told_to_save = True
                    link.send(TrainResponse(save=Save()))
                return
            if link.feed.step > max(self.admission.last_step or math.inf, self.admission.published):
                return
            message = link.feed.next(only_full=link.unanswered > 0)
            if message is None:
                return
            link.unanswered += 1
            link.send(message)

    def progress(self) -> WatchResponse:
        evaluated, evaluating = self.dispatcher.evaluations.progress
        return WatchResponse(
            state=self.state,
            reason=self._reason,
            published=self.admission.published,
            open_step=self.admission.open_step,
            joined=self.admission.joined,
            evaluated=evaluated,
            evaluating=evaluating,
            outages=self.outages.seconds,
            skipped=sorted(self.outages.skipped),
        )
