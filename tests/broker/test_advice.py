import pytest

from tunix_broker.monitoring.advice import advise
from tunix_broker.monitoring.intervals import CAUSES

SERVICES = {"trainer": None, "sampler": None, "rollout": None, "environment": "web"}


def advice(cause, detail="", busy=0.2, sampler_busy=0.3, hot=None, without=None, **changes):
    wait = {"cause": cause, "detail": detail, "environment": changes.get("environment", "web")}
    recent = {
        "seconds": 10,
        "first_step": changes.get("step", 2),
        "last_step": changes.get("step", 2),
        "trainer_busy": busy,
        "sampler_busy": sampler_busy,
        "idle": dict.fromkeys(CAUSES, 0.1) | {cause: 7},
        "waited_for": [wait],
    }
    replicas = [
        {"service": service, "environment": name, "cpu": 0.95 if service == hot else 0.1}
        for service, name in SERVICES.items()
        if service != without
    ]
    situation = {"state": "running", "replicas": replicas, "workers_full": changes.get("full", 0)}
    situation |= changes.get("now", {})
    pipeline = {"depth": changes.get("depth", "auto"), "max_staleness": 4}
    return advise(recent, situation, ["web"], pipeline)


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        (advice("environment", "tool search"), "most of all the tool `search` of `web`"),
        (advice("environment", "tool search"), "so that more episodes run at once"),
        (advice("reward"), "raise `pipeline.max_staleness`"),
        (advice("reward", depth=1), "raise `pipeline.depth`"),
        (advice("scoring", "teacher"), "`train.teacher_replicas`"),
        (advice("scoring", "judge"), "by the judge of `web`: judge more groups at once"),
        (advice("other", now={"no_teacher": True}), "No teacher is ready"),
        (advice("environment", "no replica"), "`environments.web.replicas`"),
        (advice("environment", "no replica", environment="far"), "add servers for `far`"),
        (advice("reward", hot="environment"), "`environments.web.replicas`"),
        (advice("environment", full=0.9), "`rollout.replicas`"),
        (advice("other", hot="rollout"), "`rollout.replicas`"),
        (advice("sampler_queue", step=1), "the start distorts it. The trainer waits"),
        (advice("sampler_queue", "no sampler"), "Unless the run has just started or resumed"),
        (advice("sampler_queue"), "`sampler.replicas`"),
        (advice("generation", sampler_busy=0.95), "`sampler.replicas`"),
        (advice("generation", "the sampler's turn", sampler_busy=0.9), "run on more of them"),
        (advice("generation"), "so that more episodes run at once"),
        (advice("weights"), "waits 70% of its time for the weights"),
        (advice("generation", busy=0.9), "The trainer is the limit"),
        (advice("other", busy=0.9, now={"trainer_silent_seconds": 60}), "it is stuck"),
        (advice("other", busy=0.9, now={"trainer_silent_seconds": 18}), "trainer is the limit"),
        (advice("environment", "reset", environment="far"), "a thread for each open episode"),
        (advice("environment", "reset"), "so that more episodes run at once"),
        (advice("environment", now={"suspects": 4}), "4 groups are being played separately"),
        (advice("generation", without="sampler"), "No sampler replica is reporting"),
    ],
    ids=lambda value: value[-30:],
)
def test_advice(sentence, expected):
    assert expected in sentence
