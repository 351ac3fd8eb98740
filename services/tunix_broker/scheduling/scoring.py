"""Puts what a judge and a teacher have said into a group's episodes.

From then on the stored episodes hold all that decides their gradient, so neither a restart nor a replay
asks anyone again.
"""

from collections.abc import Sequence

from tunix_common.protos.broker_pb2 import Scores
from tunix_common.protos.episode_pb2 import Episode

JUDGE_PART = "judge"
"""The name of the judge's reward among an episode's reward parts."""


def apply_scores(scores: Scores, episodes: Sequence[Episode]) -> None:
    """Changes the group's graded episodes in place. If the scoring failed, each becomes an error."""
    for episode in episodes:
        episode.spans.extend(scores.spans)
    if scores.error:
        for episode in episodes:
            episode.status, episode.error = Episode.STATUS_ERROR, scores.error
            episode.ClearField("reward")
            episode.ClearField("reward_parts")
        return
    for episode, reward in zip(episodes, scores.rewards, strict=False):
        episode.reward += reward
        episode.reward_parts[JUDGE_PART] += reward
        if episode.replies:  # Like any final reward, it counts with the last reply.
            episode.replies[-1].reward += reward
    segments = [segment for episode in episodes for segment in episode.segments]
    for segment, logprobs in zip(segments, scores.teacher_logprobs, strict=False):
        segment.teacher_logprobs = logprobs
