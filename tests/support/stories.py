"""Writes a run's log directly, at times of the test's choosing."""

import json
from unittest import mock

from tests.support.episodes import make_episode
from tunix_broker.metrics.steps import step_metrics
from tunix_broker.monitoring.monitor import Monitor
from tunix_broker.store.records import Group
from tunix_broker.store.resuming import record_config
from tunix_broker.store.run_store import RunStore
from tunix_common.protos.broker_pb2 import StepApplied
from tunix_common.protos.episode_pb2 import Span
from tunix_common.protos.telemetry_pb2 import ReportRequest


def spans(*entries):
    """Each entry is a name, a start, an end, and perhaps a detail."""
    return [Span(**dict(zip(("name", "start", "end", "detail"), e, strict=False))) for e in entries]


def at(moment):
    return mock.patch("time.time", new=lambda: moment)


class Story:
    """Groups must be told in the order in which they end."""

    def __init__(self, config):
        config.run_dir.mkdir(parents=True, exist_ok=True)
        self.config = config
        self.store = RunStore(config.run_dir, write=True)
        record_config(self.store, config)
        self.monitor = Monitor(config, self.store)
        self._groups = 0

    def group(
        self,
        started,
        *episodes,
        step=None,
        state="finished",
        name=None,
        version=0,
        scored=None,
        **fields,
    ):
        """Each episode is a list of spans. `fields` are set on all of them.

        `scored` is when its scoring ended, and the spans of that.
        """
        self._groups += 1
        name = name or self.config.environments[0].name
        with at(started):
            self.store.add_group(Group(self._groups, name, "{}", 0, len(episodes), version, due=0))
        for index, entries in enumerate(episodes):
            episode = make_episode(self._groups, index, None if state == "failed" else index % 2)
            episode.MergeFrom(type(episode)(spans=spans(*entries), **fields))
            with at(ended := max(entry[2] for entry in entries)):
                self.store.add_episode(episode)
        advantages = {index: index % 2 - 0.5 for index in range(len(episodes))} if step else {}
        if scored:
            ended, *entries = scored
            self.store.begin_scoring(self._groups)
            for id, episode in self.store.graded_episodes(self._groups).items():
                episode.spans.extend(spans(*entries))
                self.store.replace_episode(id, episode)
        with at(ended):
            self.store.end_group(self._groups, state, advantages)
        if step:
            self.store.join(self._groups, step)

    def report(self, service, time, *entries, **gauges):
        self.monitor.hear(
            ReportRequest(
                service=service, replica=service, time=time, spans=spans(*entries), gauges=gauges
            )
        )

    def publish(self, step, began, closed, ended, *work):
        """Returns the step's line."""
        with at(closed):
            self.store.close_step(step, 1)
        busy = sum(entry[2] - entry[1] for entry in work) / (ended - began)
        applied = StepApplied(step=step, spans=spans(("step", began, ended), *work))
        with at(ended):
            line = step_metrics(self.store, step, {"trainer_busy": busy}, 1)
        line |= self.monitor.step_figures(applied)
        self.store.publish(step, line)
        self.store.commit()
        return json.loads(json.dumps(line, allow_nan=False))


def write_long_run(config, steps, reply):
    """A run with 32 episodes in each step of 10 seconds. Every model's reply is `reply`."""
    story = Story(config)
    story.store.commit()
    story.store.db.execute("PRAGMA synchronous = OFF")
    messages = [{"role": "assistant", "content": reply}, {"role": "tool", "content": reply}]
    for step in range(1, steps + 1):
        t = 10.0 * step
        for group in range(4):
            episodes = [
                [("generation", t, t + 1), ("tool", t + 1, t + 2 + group + index / 8, reply)]
                for index in range(8)
            ]
            story.group(t, *episodes, step=step, messages_json=json.dumps(messages))
        story.report("trainer", t + 8, ("micro_batch", t + 6, t + 8))
        story.report("sampler", t + 8, ("generate", t, t + 1))
        story.publish(step, t, t + 6, t + 10, ("micro_batch", t + 6, t + 10))
    return story
