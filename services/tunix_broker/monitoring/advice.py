"""Turns the recent figures into brief advice: what to scale, or why more replicas will not help."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tunix_common.telemetry.names import Cause, Detail

_SATURATED = 0.8
_LEAST_SILENCE_SECONDS = 15
_SUBJECTS = {
    Cause.ENVIRONMENT: "environments",
    Cause.REWARD: "rewards",
    Cause.SCORING: "groups to be scored",
    Cause.SAMPLER_QUEUE: "a place in a sampler",
    Cause.GENERATION: "generation",
    Cause.WEIGHTS: "the weights to reach the samplers",
    Cause.STALENESS: "groups that the staleness limit holds back",
    Cause.COMPILE: "compilation",
    Cause.CHECKPOINT: "checkpoints",
    Cause.OTHER: "the broker and the rollout workers",
}


def advise(
    recent: Mapping[str, Any] | None,
    situation: Mapping[str, Any],
    environments: Sequence[str],
    pipeline: Mapping[str, Any],
) -> str:
    """`recent` sums up the last steps. `environments` are those that the platform hosts."""
    if situation["state"] == "running" and (absent := _absent(situation, environments)):
        return f"No {absent} is reporting: see its log, or on Kubernetes start its Deployment."
    if situation["state"] == "running" and (trouble := _trouble(recent, situation)):
        return trouble
    if not recent:
        return "There is no advice until a step has been measured."
    if recent["trainer_busy"] >= _SATURATED:
        return (
            f"The trainer is the limit, at {recent['trainer_busy']:.0%} busy: give it more chips, "
            "as more replicas of the other services will not help."
        )
    cause = max(recent["idle"], key=recent["idle"].get)
    wait: Mapping[str, Any] = next((w for w in recent["waited_for"] if w["cause"] == cause), {})
    share = f"{recent['idle'][cause] / recent['seconds']:.0%} of its time"
    if wait.get("detail") == Detail.NO_TRAINER:
        return f"The trainer lost {share} to a restart: see its log for the cause."
    if wait.get("detail") == Detail.NO_SAMPLER:
        return (
            f"The trainer lost {share} while no sampler was ready. Unless the run has just started "
            "or resumed, see the samplers' logs."
        )
    fact = f"The trainer waits {share} for {_SUBJECTS[cause]}{_culprit(cause, wait)}"
    if recent["last_step"] == 1:
        fact = f"Only step 1 has been measured, and the start distorts it. {fact}"
    if scale := _what_to_scale(cause, wait, recent, situation, environments):
        return f"{fact}: {scale}."
    if cause == Cause.COMPILE:
        return f"{fact}: that should end after warm-up, and more replicas will not help."
    if cause == Cause.CHECKPOINT:
        return f"{fact}: raise `train.checkpoint_every`, or save them to a faster place."
    if cause == Cause.OTHER:
        return f"{fact}: more replicas will not help, so check the broker's disk and the network."
    at_bound = pipeline["depth"] in ("auto", pipeline["max_staleness"])
    key = "pipeline.max_staleness" if at_bound else "pipeline.depth"
    return f"{fact}: raise `{key}`, so that more episodes run at once. More replicas will not help."


def _trouble(recent: Mapping[str, Any] | None, situation: Mapping[str, Any]) -> str | None:
    """What holds the run up now, which the figures of its past steps cannot show."""
    if suspects := situation.get("suspects"):
        return (
            f"A service keeps dying, so {suspects} groups are being played separately to find the "
            "task that kills it: see the logs of the environment hosts and the rollout workers."
        )
    if situation.get("no_teacher"):
        return "No teacher is ready: see its log, or on Kubernetes start its Deployment."
    silence = situation.get("trainer_silent_seconds", 0)
    if recent:
        step_seconds = recent["seconds"] / (recent["last_step"] - recent["first_step"] + 1)
        if silence > max(_LEAST_SILENCE_SECONDS, 2 * step_seconds):
            return (
                f"The trainer has finished none of its work for {silence:.0f} s, and a step used to "
                f"take {step_seconds:.0f} s: unless it is saving a checkpoint it is stuck, so see "
                "its log, and restart it or wait until it restarts by itself."
            )
    return None


def _absent(situation: Mapping[str, Any], environments: Sequence[str]) -> str | None:
    present = {(replica["service"], replica["environment"]) for replica in situation["replicas"]}
    needed = [("trainer", None), ("sampler", None), ("rollout", None)]
    if not situation.get("needs_sampler", True):
        needed.remove(("sampler", None))
    for service, name in [*needed, *(("environment", name) for name in environments)]:
        if (service, name) not in present:
            return f"host of `{name}`" if name else f"{service} replica"
    return None


def _culprit(cause: str, wait: Mapping[str, Any]) -> str:
    if cause == Cause.SCORING and wait.get("detail") == Detail.JUDGE:
        return f", most of all by the judge of `{wait['environment']}`"
    if cause not in (Cause.ENVIRONMENT, Cause.REWARD) or not wait:
        return ""
    environment, detail = wait["environment"], wait["detail"]
    if cause == Cause.ENVIRONMENT and detail.startswith(Detail.TOOL_PREFIX):
        tool = detail.removeprefix(Detail.TOOL_PREFIX)
        return f", most of all the tool `{tool}` of `{environment}`"
    if detail == Detail.NO_REPLICA:
        return f", most of all a free host of `{environment}`"
    return f", most of all `{environment}`"


def _what_to_scale(
    cause: str,
    wait: Mapping[str, Any],
    recent: Mapping[str, Any],
    situation: Mapping[str, Any],
    hosted: Sequence[str],
) -> str | None:
    environment = wait.get("environment")
    # Python uses one core at a time, so a replica near a whole core is saturated.
    saturated = Counter(
        replica["environment"] or replica["service"]
        for replica in situation["replicas"]
        if replica["cpu"] >= _SATURATED
    )
    if cause == Cause.SCORING and wait.get("detail") == Detail.TEACHER:
        return f"add teachers, {_by('train.teacher_replicas')}"
    if cause == Cause.SCORING and wait.get("detail") == Detail.JUDGE:
        return "judge more groups at once, with a higher `pipeline.max_staleness` or `max_calls`"
    if cause == Cause.SAMPLER_QUEUE or (
        cause == Cause.GENERATION and (recent["sampler_busy"] or 0) >= _SATURATED
    ):
        if any(waited["detail"] == Detail.SHARED_DEVICES for waited in recent["waited_for"]):
            return "it shares its devices with the sampler, so run on more of them"
        return f"add samplers, {_by('sampler.replicas')}"
    if cause in (Cause.ENVIRONMENT, Cause.REWARD) and (
        wait.get("detail") == Detail.NO_REPLICA or saturated[environment]
    ):
        if environment in hosted:
            return f"add hosts for it, {_by(f'environments.{environment}.replicas')}"
        return f"add servers for `{environment}`"
    # A server with no thread free leaves a new stream unanswered, which looks like a slow Reset.
    if wait.get("detail") == Detail.RESET and environment not in hosted:
        return (
            f"the servers of `{environment}` are slow to start an episode, so give them a thread "
            "for each open episode, or add servers"
        )
    if cause not in (Cause.COMPILE, Cause.CHECKPOINT) and (
        situation["workers_full"] >= 0.5 or saturated["rollout"]
    ):
        return f"the rollout workers are full, so add some, {_by('rollout.replicas')}"
    return None


def _by(key: str) -> str:
    """On Kubernetes, the run file sets only the count that a Deployment starts with."""
    return f"with `{key}` or `kubectl scale`"
