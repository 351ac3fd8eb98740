"""Draws a step's episodes, and takes them through the broker to micro-batches."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.broker import HandBroker
from tests.support.episodes import make_episode, make_segment
from tests.support.papers import Sample
from tests.support.runs import make_config
from tunix_common.rpc.arrays import pack_floats

GROUP_SIZE, LONGEST, TEMPERATURE = 4, 48, 0.7


class Played(NamedTuple):
    reward: float
    segments: list
    """The tokens of each, and which of them were sampled."""
    recorded: np.ndarray
    """The sampler's logprobs, for all the segments' sampled tokens."""
    replies: tuple = ()

    def sampled(self, logprobs):
        """Picks the sampled tokens' values. `logprobs` gives one for each token of a segment."""
        return np.concatenate([logprobs(tokens)[mask] for tokens, mask in self.segments])

    def as_sample(self, current, reference):
        return Sample(self.reward, self.sampled(current), self.recorded, self.sampled(reference))

    def split(self, values):
        """Undoes `sampled`: an array for each segment, with 0 where no token was sampled."""
        ends = np.cumsum([mask.sum() for _, mask in self.segments])
        for (tokens, mask), part in zip(self.segments, np.split(values, ends[:-1]), strict=True):
            whole = np.zeros(len(tokens))
            whole[mask] = part
            yield whole


def naive_logprobs(naive, tensors):
    """A function from tokens to their logprobs, for a NaiveModel with these tensors."""

    def logprobs(tokens):
        table = naive.table(tensors, tokens, TEMPERATURE)
        return np.append(0, table[np.arange(len(tokens) - 1), tokens[1:]])

    return logprobs


def step_config(folder, model, train, groups=1, group_size=GROUP_SIZE, **keys):
    return make_config(
        folder,
        model,
        rollout={
            "group_size": group_size,
            "max_episode_tokens": LONGEST,
            "temperature": TEMPERATURE,
        },
        pipeline={"groups_per_step": groups, "max_staleness": 0},
        train={"steps": 1, "buckets": [LONGEST], **train},
        **keys,
    )


def draw_step(seed, logprobs, groups=3):
    """The first group's rewards are equal. Each episode fits one row, in up to three segments."""
    random = np.random.default_rng(seed)

    def segment(prompt, room):
        reply = random.choice([5, 7, 8], random.integers(1, room - len(prompt)), p=[0.1, 0.7, 0.2])
        mask = np.append(np.zeros(len(prompt), bool), random.random(len(reply)) < 0.8)
        mask[-1] = True
        return np.append(prompt, reply), mask

    def episode(prompt, reward):
        count = random.integers(1, 4)
        segments = [segment(prompt[place:], LONGEST // count) for place in range(count)]
        exact = Played(reward, segments, None).sampled(logprobs)
        # Some tokens are past each loss's bounds, and some episodes are within GSPO's.
        noise = random.choice([-0.9, -0.4, -0.22, 0, 0.1, 0.4, 0.9], len(exact))
        drift = random.choice([-0.1, -3.5e-4, 0, 2e-4, 3.5e-4, 0.1])
        recorded = np.minimum(exact + noise - noise.mean() + drift, 0)
        return Played(reward, segments, recorded.astype(np.float32).astype(np.float64))

    rewards = [[0.5] * GROUP_SIZE, *random.random((groups - 1, GROUP_SIZE)).tolist()]
    prompts = random.integers(0, 11, (groups, 6))
    return [
        [episode(prompt, reward) for reward in group]
        for prompt, group in zip(prompts, rewards, strict=True)
    ]


def micro_batches(model, train, groups, buckets, *, places=None, eager=False, teacher=None):
    """Returns them and the denominator. With `eager`, the trainer asks after each group.

    `teacher` gives a logprob for each token of a segment.
    """
    with tempfile.TemporaryDirectory() as folder:
        config = step_config(Path(folder), model, train, places or len(groups), len(groups[0]))
        broker = HandBroker(config, buckets)
        batches = []
        for number, group in enumerate(groups):
            for index, played in enumerate(group):
                parts = zip(played.segments, played.split(played.recorded), strict=True)
                segments = [make_segment(*segment, logprobs) for segment, logprobs in parts]
                episode = make_episode(number, index, played.reward, segments)
                episode.replies.extend(played.replies)
                broker.submit(episode)
            if teacher:
                parts = [segment for played in group for segment in played.segments]
                logprobs = [pack_floats(teacher(tokens)[mask]) for tokens, mask in parts]
                broker.score(number, teacher_logprobs=logprobs)
            if eager or number == len(groups) - 1:
                taken, close = broker.take()
                batches += taken
        broker.store.close()
    return batches, close.denominator
