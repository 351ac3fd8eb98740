"""The broker's whole state, as a machine with no socket and no clock.

`service` applies the events that have arrived, and then calls `advance`, which makes every decision
that has become possible. All of the state can be rebuilt from the store, which is what a start does.
"""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from tunix_broker.metrics.steps import step_metrics
from tunix_broker.scheduling.admission import Admission, AutoDepth
from tunix_broker.scheduling.dispatcher import Dispatcher
from tunix_broker.scheduling.outages import Outages
from tunix_broker.store.run_store import RunStore
from tunix_broker.tasks.inputs import Inputs
from tunix_broker.training.feed import Feed, TrainerLink, narrowest_groups
from tunix_broker.training.fencing import Fencing
from tunix_common.algorithms.registry import algorithm_of
from tunix_common.config import RunConfig
from tunix_common.protos.broker_pb2 import (
    StepApplied,
    TrainerHello,
    TrainRequest,
    TrainResponse,
    WatchResponse,
    Welcome,
)

_log = logging.getLogger(__name__)


class Run:
    """Joins the broker's parts: it fills steps with finished groups, publishes them, and ends."""

    def __init__(
        self,
        config: RunConfig,
        store: RunStore,
        inputs: Inputs,
        more_metrics: Callable[[StepApplied], Mapping[str, Any]] = lambda _: {},
    ) -> None:
        """`more_metrics` adds to each step's line in metrics.jsonl, as the step is published."""
        self.config = config
        self._more_metrics = more_metrics
        self.store = store
        self.vocabulary, self.routes = inputs.vocabulary, inputs.routes
        self.max_tokens = config.rollout.max_episode_tokens
        self.algorithm = algorithm_of(config.train)
        self.algorithm.check()
        self.algorithm.check_group_size(config.rollout.group_size)

        pipeline = config.pipeline
        depth = min(1, pipeline.max_staleness) if pipeline.depth == "auto" else pipeline.depth
        self._auto = AutoDepth(pipeline.max_staleness, depth) if pipeline.depth == "auto" else None
        self.admission = Admission(
            size=pipeline.groups_per_step,
            max_staleness=pipeline.max_staleness,
            depth=depth,
            wait_for_stragglers=pipeline.stragglers == "wait",
            last_step=config.train.steps,
            published=store.published(),
            open_step=store.open_step(),
            joined=len(store.groups_in(store.open_step())),
            due=store.due_steps(),
            finished=store.finished_groups(),
        )
        self.dispatcher = Dispatcher(config, store, inputs, self.admission, self.algorithm)
        self.outages = Outages(config)
        self.fencing = Fencing(config, store)
        self.trainer: TrainerLink | None = None
        self.state = WatchResponse.STATE_RUNNING
        self._reason = ""
        self.archive_problem = ""
        """Why the archive's last file could not be written, if so."""
        if self.admission.open_step == 1:
            self.dispatcher.evaluations.begin(0)

    @property
    def _is_running(self) -> bool:
        return self.state == WatchResponse.STATE_RUNNING

    @property
    def _is_trained(self) -> bool:
        return self.admission.is_over(self.dispatcher.tasks_left)

    # Decisions

    def advance(self) -> None:
        """Fills and closes steps, leases out groups, and sends the trainer what is ready."""
        if self._is_running and (reason := self.outages.explain()):
            self._end(WatchResponse.STATE_FAILED, reason)
        if self._is_running:
            self.dispatcher.skip(self.outages.skipped)
            self.dispatcher.end_hopeless_groups()
            self.dispatcher.evaluations.conclude()
            self._fill_steps()
            self._check_for_end()
        if self._is_running:
            self.dispatcher.lease_out()
        if self.trainer:
            self._feed(self.trainer)

    def _fill_steps(self) -> None:
        admission, store = self.admission, self.store
        while admission.last_step is None or admission.open_step <= admission.last_step:
            while (group := admission.join_next()) is not None:
                store.join(group, admission.open_step)
            # The score before training must see version 0 alone.
            first_evaluation_runs = 0 in self.dispatcher.evaluations.open
            if first_evaluation_runs or not admission.can_close(self.dispatcher.tasks_left):
                return
            if (share := self.config.train.keep_widest) < 1:
                store.leave_out(narrowest_groups(store, admission.open_step, share))
            lengths = store.sampled_tokens(admission.open_step)
            store.close_step(admission.open_step, self.algorithm.denominator(lengths))
            admission.close()

    def _feed(self, link: TrainerLink) -> None:
        published, last_step = self.admission.published, self.admission.last_step
        if not self._is_running:
            link.stop()
        elif self._is_trained:
            # A trainer that was restarted from a checkpoint may still have steps to catch up on.
            link.send_steps(up_to=published)
            link.ask_to_save(published)
        else:
            link.send_steps(up_to=math.inf if last_step is None else max(last_step, published))

    def _check_for_end(self) -> None:
        """A run is over once its last step is published, evaluated and saved."""
        published, ungraded = self.admission.published, self.dispatcher.evaluations.ungraded
        if reason := self.dispatcher.stop_if_failing():
            self._end(WatchResponse.STATE_FAILED, reason)
        elif 0 in ungraded:
            self.dispatcher.owed.run_stopped(since=0)
            self._end(WatchResponse.STATE_FAILED, ungraded[0])
        elif self._is_trained:
            self.dispatcher.evaluations.begin(published)
            if self.dispatcher.evaluations.open:
                return
            if published == 0 and (reason := self.dispatcher.stop_if_failing(at_least=1)):
                self._end(WatchResponse.STATE_FAILED, reason)
            elif published == self.store.saved_step():
                if reason := self.dispatcher.filtered.explain(published) or ungraded.get(published):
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

    # Events. Those from rollout workers go straight to the dispatcher.

    def connect_trainer(
        self, hello: TrainerHello, send: Callable[[TrainResponse], None], close: Callable[[], None]
    ) -> TrainerLink:
        """Makes this stream the trainer's, and closes the one before it."""
        if self.trainer:
            self.trainer.close()
        # These steps were applied, but their reports were lost with the last stream or trainer.
        reports = {applied.step: applied for applied in hello.applied}
        for step in range(self.admission.published + 1, hello.version + 1):
            self._publish(reports.get(step, StepApplied(step=step)))
        send(TrainResponse(welcome=Welcome(published=self.admission.published)))
        if hello.saved.step:
            send(TrainResponse(retain=self.fencing.record(hello.saved)))
        feed = Feed(
            self.config, self.store, hello.version, hello.buckets, hello.row_costs, self.routes
        )
        self.trainer = TrainerLink(feed, send, close, hello.shares_devices)
        return self.trainer

    def hear_trainer(self, link: TrainerLink, request: TrainRequest) -> None:
        if request.HasField("saved"):
            link.send(TrainResponse(retain=self.fencing.record(request.saved)))
        elif request.HasField("served"):
            self.admission.served = request.served
        else:
            link.unanswered, link.silent_seconds = max(link.unanswered - 1, 0), 0
            if request.HasField("applied") and request.applied.step < link.feed.step:
                self._publish(request.applied)

    def disconnect_trainer(self, link: TrainerLink) -> None:
        if link is self.trainer:
            self.trainer = None

    def _publish(self, applied: StepApplied) -> None:
        """Logs the step as applied, which lets new groups start at its version."""
        step = applied.step
        is_closed = step < self.admission.open_step
        if step != self.admission.published + 1 or not is_closed:
            return
        if self.config.is_supervised:  # No sampler's logprobs were there to be compared with.
            for name in [name for name in applied.metrics if name.endswith("logprob_gap")]:
                del applied.metrics[name]
        reported = {name: value for name, value in applied.metrics.items() if math.isfinite(value)}
        metrics = step_metrics(self.store, step, reported, self.admission.depth)
        self.store.publish(step, {**metrics, **self._more_metrics(applied)})
        _log.info("published version %d: reward %.3f", step, metrics["reward"])
        self.admission.published = step
        self.dispatcher.evaluations.published(step)
        if self._auto:
            self._auto.published(whole_step_waits=self.admission.open_step > step + 1)

    def hear_mismatch(self, reason: str) -> None:
        """A sampler's logits differ from the trainer's. In a new run, the run file is to blame."""
        _log.warning("a sampler has been removed. %s", reason)
        if self._is_running and not self.store.has_any_episode():
            self._end(WatchResponse.STATE_FAILED, reason)

    def pass_time(self, seconds: float) -> None:
        """Accounts for the time since the last call, during which the state was as it is now."""
        leases = self.dispatcher.leases
        leases.expire(seconds)
        if self._is_running:
            self.outages.pass_time(seconds, leases, has_trainer=self.trainer is not None)
        if self.trainer and self.trainer.unanswered:
            self.trainer.silent_seconds += seconds
        if self._auto:
            trainer_waits = self.trainer is not None and not self.trainer.unanswered
            # While the first evaluation holds step 1 open, no depth would help.
            held = self.admission.held_by_depth and 0 not in self.dispatcher.evaluations.open
            self._auto.observe(seconds, trainer_waits, held, leases.sampler_load)
            self.admission.depth = self._auto.depth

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
            suspects=len(self.dispatcher.suspects),
            lost_trials=self.dispatcher.suspects.lost_trials,
            archive_problem=self.archive_problem,
            model=self.config.model,
        )
