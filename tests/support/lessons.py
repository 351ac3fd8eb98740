"""Writes a run's log directly, with tasks and rewards of the test's choosing."""

import json
from statistics import fmean

from tests.support.episodes import make_episode
from tests.support.stories import Story, at
from tunix_broker.metrics.evaluations import evaluation_metrics
from tunix_broker.store.records import Group
from tunix_common.protos.episode_pb2 import Reply

PROMPT = {"role": "system", "content": "Answer."}


class Lessons:
    """An advantage is the reward minus its group's mean. Every episode with a reward of 0 is cut off."""

    def __init__(self, config):
        self._now = 1000.0
        with at(self._now):
            self._story = Story(config)
        self.store = self._story.store
        self.store.commit()
        self.store.db.execute("PRAGMA synchronous = OFF")

    def play(
        self, question, rewards, *, step=None, evaluation=None, reply=None, part="right", **fields
    ):
        """Returns the group's id. A reward of None is an error."""
        id, name = self.store.next_group_id(), self._story.config.environments[0].name
        task = json.dumps({"question": question})
        with at(self._now + 0.5):
            self.store.add_group(Group(id, name, task, 0, len(rewards), 0, evaluation=evaluation))
            for index, reward in enumerate(rewards):
                episode = make_episode(id, index, reward)
                if reward is not None:
                    text = reply or f"reply {index}"
                    finish = Reply.FINISH_STOP if reward else Reply.FINISH_LENGTH
                    episode.replies.add(start=2, end=3, message=1, text=text, finish=finish)
                    episode.messages_json = json.dumps(
                        [PROMPT, {"role": "assistant", "content": text}]
                    )
                    episode.MergeFrom(type(episode)(reward_parts={part: reward}, **fields))
                self.store.add_episode(episode)
            graded = {index: r for index, r in enumerate(rewards) if r is not None}
            advantages = {i: r - fmean(graded.values()) for i, r in graded.items()} if step else {}
            self.store.end_group(id, "finished" if evaluation is None else "evaluated", advantages)
        if step:
            self.store.join(id, step)
        self.store.commit()
        return id

    def publish(self, step, seconds=2, **figures):
        """The trainer is busy for the step's last second. `figures` are added to the step's line."""
        began, self._now = self._now, self._now + seconds
        work = ("micro_batch", self._now - 1, self._now)
        line = self._story.publish(step, began, self._now - 1, self._now, work)
        self.store.publish(step, line | figures)
        self.store.commit()

    def evaluate(self, step, rewards_by_question):
        self.store.add_evaluation(step)
        for question, rewards in rewards_by_question.items():
            self.play(question, rewards, evaluation=step)
        with at(self._now):
            line = evaluation_metrics(self.store, step, self._story.config.eval)
        self.store.end_evaluation(step, line)
        self.store.commit()

    def close(self):
        self.store.close()
