"""The names that one service records and another looks for.

Their values are in run folders, metrics and traces, so add to them and never change one.
"""

import enum


class Cause(enum.StrEnum):
    """Why a trainer or a sampler was idle. A span with one of these names counts under it."""

    ENVIRONMENT = "environment"
    REWARD = "reward"
    SCORING = "scoring"
    SAMPLER_QUEUE = "sampler_queue"
    GENERATION = "generation"
    WEIGHTS = "weights"
    STALENESS = "staleness"
    COMPILE = "compile"
    CHECKPOINT = "checkpoint"
    OTHER = "other"


CAUSES = tuple(cause.value for cause in Cause)


class SpanName(enum.StrEnum):
    """Spans that are not named for a cause."""

    TOOL = "tool"
    """In an episode: one tool call. It counts under `environment`."""
    GENERATE = "generate"
    """In a sampler: at least one request is open."""
    WEIGHTS_LOAD = "weights_load"
    """In a sampler: its engine is taking new weights."""


class Detail(enum.StrEnum):
    """Details of spans that change the broker's account or its advice."""

    JUDGE = "judge"
    TEACHER = "teacher"
    NO_REPLICA = "no replica"
    NO_SAMPLER = "no sampler"
    NO_TRAINER = "no trainer"
    PROGRAM = "program"
    RESET = "reset"
    SHARED_DEVICES = "the sampler's turn"
    TOOL_PREFIX = "tool "
    """Followed by the names of the tools that were called."""


class Gauge(enum.StrEnum):
    """Current values that a service reports, and that the broker or `tunixctl status` reads."""

    VERSION = "version"
    DUTY_CYCLE = "duty_cycle"
    FLOPS_PER_TOKEN = "flops_per_token"
    PEAK_FLOPS = "peak_flops"
    OPEN_REQUESTS = "open_requests"
    OPEN_EPISODES = "open_episodes"
    RUNNING_GROUPS = "running_groups"
