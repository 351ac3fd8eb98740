"""Shows a local run as it goes: what is starting, each step, each score, and what looks wrong."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from typing import Any

import psutil
from rich.console import Console

from tunix_broker.metrics.troubles import Troubles, count_troubles
from tunix_broker.store.database import NoRun
from tunix_broker.store.episodes import read_episodes
from tunix_broker.store.reports import Series
from tunix_broker.store.run_store import RunStore
from tunix_common.config import RunConfig
from tunix_common.episodes import IGNORED
from tunix_common.protos.broker_pb2 import WatchResponse
from tunix_console.views.transcripts import about_ignored, doubt_about_parts, show_episode
from tunix_sampler.weights.join_check import TOLERANCES

_FLAT_STEPS = 3
_OUTAGE_SECONDS = 10
_SIGN_OF_LIFE_SECONDS = 30
_FAILURES = {
    "failed_groups": "failed group",
    "failed_episodes": "failed episode",
    "tool_errors": "failed tool call",
}


class Progress:
    """Prints the lines of `tunixctl train`, from the broker's updates and the run's log."""

    def __init__(self, config: RunConfig, console: Console) -> None:
        self._config = config
        self._console = console
        self.spinner = console.status("Starting")
        self._began = time.monotonic()
        self._starting: list[str] = []
        self._last_sign_of_life: dict[int, tuple[float, float]] = {}
        """For each process that is starting: when it was last reported, and its CPU seconds then."""
        self._last_shown = {"steps": -1, "evaluations": -1}
        self._archive_problem = ""
        self._flat_steps = 0
        self._gap_checked = False
        self._absent: set[str] = set()
        self._skipped: set[str] = set()
        self._has_suspects = False
        self._named_causes: set[str] = set()
        self._failures_known_until = time.time()
        self._new_lines("evaluations")
        if earlier := self._new_lines("steps"):
            console.print(f"Resuming {config.run_dir} after step {earlier[-1]['step']}")

    def starting(self, name: str) -> None:
        if name not in self._starting:
            self._starting.append(name)
        if name in ("trainer", "sampler", "sampler-0", "teacher", "teacher-0"):
            self._say(f"{name}: loading the model and compiling")

    def still_starting(self, name: str, pid: int) -> None:
        """Call it often. Now and then it says how hard the service works, to tell slow from stuck."""
        now = time.monotonic()
        since, cpu_before = self._last_sign_of_life.setdefault(pid, (now, 0.0))
        if now - since < _SIGN_OF_LIFE_SECONDS:
            return
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            cpu = sum(sum(p.cpu_times()[:2]) for p in (process, *process.children(recursive=True)))
            self._last_sign_of_life[pid] = now, cpu
            cores = max(cpu - cpu_before, 0) / (now - since)
            self._say(f"{name}: still starting, and using {cores:.1f} CPU cores")

    def ready(self, name: str) -> None:
        self._starting.remove(name)
        self._say(f"{name}: ready")

    def show(self, update: WatchResponse) -> None:
        lines = [(line["time"], self._show_step, line) for line in self._new_lines("steps")]
        lines += [(line["time"], self._show_score, line) for line in self._new_lines("evaluations")]
        for _, show, line in sorted(lines, key=lambda entry: entry[0]):
            show(line)
        self._show_outages(update)
        # A step's line names what went wrong, but a broken tool or judge may let no step end.
        if update.state == WatchResponse.STATE_FAILED:
            self._name_causes_since(0, "tool_errors")
        elif time.time() - (since := self._failures_known_until) > _SIGN_OF_LIFE_SECONDS:
            self._failures_known_until = time.time()
            self._name_causes_since(since, "failed_groups")
        if update.suspects and not self._has_suspects:
            self.warn("a task may be killing a service. The suspects are played apart, to find it.")
        self._has_suspects = update.suspects > 0
        if update.archive_problem not in ("", self._archive_problem):
            self.warn(update.archive_problem)
        self._archive_problem = update.archive_problem
        if update.state == WatchResponse.STATE_FINISHED and update.reason:
            self.warn(update.reason)
        if self._starting:
            self.spinner.update(f"Waiting for {', '.join(self._starting)}")
        elif update.evaluating:
            self.spinner.update(f"Evaluating: {update.evaluated} of {update.evaluating} tasks")
        else:
            groups = self._config.pipeline.groups_per_step
            joined = update.joined if update.open_step == update.published + 1 else groups
            self.spinner.update(f"Step {update.published + 1}: {joined} of {groups} groups")

    def _show_outages(self, update: WatchResponse) -> None:
        absent = {name for name, seconds in update.outages.items() if seconds > _OUTAGE_SECONDS}
        for name in sorted(absent - self._absent):
            # A service that is starting has been announced already.
            label = name.removesuffix(" worker").replace(" `", "-").rstrip("`")
            if not any(starting.startswith(label) for starting in self._starting):
                self.warn(f"no {name} is up. The run waits for one, up to faults.outage_limit.")
        self._absent = absent
        for name in sorted(self._skipped.symmetric_difference(update.skipped)):
            news = "is skipped until it is back" if name in update.skipped else "is back"
            self.warn(f"the environment `{name}` {news}.")
        self._skipped = set(update.skipped)

    def _show_score(self, line: dict[str, Any]) -> None:
        # In a run that only evaluates, step 0 may well be another run's trained model.
        when = "" if self._config.train.steps == 0 else f" after step {line['step']}"
        self._say(f"evaluation{when}: {describe_score(line)}")
        self._name_new_causes(line.get("troubles", {}))
        part = self._config.eval.pass_part
        for name, score in line["environments"].items():
            if part and score["episodes"] and part not in score["reward_parts"]:
                self.warn(
                    f"eval.pass_part: no episode of `{name}` has the reward part `{part}`, so it has "
                    f"no pass@k. Its parts are: {', '.join(score['reward_parts']) or 'none'}."
                )

    def _show_step(self, line: dict[str, Any]) -> None:
        of = f"/{self._config.train.steps}" if self._config.train.steps else ""
        share = line.get("cut_off_replies")
        cut_off = f", {max(share, 0.01):.0%} of replies cut off" if share else ""
        troubles = line.get("troubles", {})
        if limits := troubles.get("cut_off_by"):
            cut_off += f" by {' and '.join(limits)}"
        totals = "".join(
            f", {_counted(sum(troubles[kind].values()), name)}"
            for kind, name in _FAILURES.items()
            if troubles.get(kind)
        )
        if forks := line.get("counts", {}).get("forks"):
            totals += f", {_counted(forks, 'fork')}"
        if self._config.is_supervised:
            shown = _counted(line["episodes"], "demonstration")
            figures = f"loss {line.get('loss', math.nan):.3f}, {shown}"
        else:
            kl = f"KL from the teacher {line['teacher_kl']:.3g}, " if "teacher_kl" in line else ""
            figures = (
                f"reward {_reward(line['reward'])}, {kl}{line['episodes']} episodes, "
                f"staleness {line['staleness_max']}"
            )
        self._say(
            f"step {line['step']}{of}: {figures}, trainer {line['trainer_busy']:.0%} busy{cut_off}"
            f"{totals}"
        )
        self._name_new_causes(troubles)
        for figures in line.get("environments", {}).values():
            doubt = doubt_about_parts(figures["reward_parts"])
            if doubt and doubt not in self._named_causes:
                self._named_causes.add(doubt)
                self.warn(doubt)
        self._name_ignored_settings(line.get("counts", {}))
        if line["skipped_updates"]:
            self.warn("the gradient was not finite, so this step left the weights as they were.")
        if self._config.is_supervised:  # Nothing was sampled, and nothing was rewarded.
            return
        if not self._gap_checked and "logprob_gap" in line and line["staleness_max"] == 0:
            self._gap_checked = True
            self._say(
                f"the sampler's and the trainer's logprobs differ by {line['logprob_gap']:.1e}"
            )
            precision = "float32" if self._config.precision == "float32" else "bfloat16"
            if line["logprob_gap"] > (self._config.sampler.join_tolerance or TOLERANCES[precision]):
                self.warn("at equal weights they should agree. The two compute different models.")
        if line.get("left_out") == line["episodes"]:
            self.warn("train.mask_cut_off left every episode out of this step. Raise the limits.")
            return
        has_signal = line["groups_with_spread"] or self._config.teacher
        self._flat_steps = 0 if has_signal else self._flat_steps + 1
        if self._flat_steps == _FLAT_STEPS:
            self.warn(
                f"for {_FLAT_STEPS} steps, the episodes of each group have had equal rewards, so "
                "there is nothing to learn from. The tasks are too easy or too hard, or the reward "
                "is wrong. One of them:"
            )
            with contextlib.closing(RunStore(self._config.run_dir)) as store:
                for episode in read_episodes(store, step=line["step"], split="train", last=1):
                    show_episode(self._console, episode)

    def _name_ignored_settings(self, counts: dict[str, int]) -> None:
        for name in counts:
            if name.startswith(IGNORED) and name not in self._named_causes:
                self._named_causes.add(name)
                self.warn(about_ignored(name))

    def _name_causes_since(self, since: float, kind: str) -> None:
        with (
            contextlib.suppress(NoRun),
            contextlib.closing(RunStore(self._config.run_dir)) as store,
        ):
            troubles = count_troubles(store.reports.troubled_since(since))
            self._name_new_causes({kind: troubles[kind]})

    def _name_new_causes(self, troubles: Troubles) -> None:
        """Each cause is spelt out once. A failed group's is also that of its episodes."""
        for kind, name in _FAILURES.items():
            for cause, count in troubles.get(kind, {}).items():
                if cause not in self._named_causes:
                    self._named_causes.add(cause)
                    self.warn(f"{_counted(count, name)}: {cause}")

    def _new_lines(self, series: Series) -> list[dict[str, Any]]:
        lines = []
        with (
            contextlib.suppress(NoRun),
            contextlib.closing(RunStore(self._config.run_dir)) as store,
        ):
            for step, line in store.reports.lines_after(series, self._last_shown[series]):
                self._last_shown[series] = step
                lines.append(json.loads(line))
        return lines

    def _say(self, text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        self._console.print(f"{minutes:3}:{seconds:02}  {text}")

    def warn(self, text: str) -> None:
        self._console.print(f"warning: {text}", style="yellow")


def describe_troubles(troubles: Troubles, when: str = "in training") -> Iterator[str]:
    """For each kind that occurred, a line with its total, and one for each cause."""
    for kind, name in (_FAILURES | {"cut_off_by": "cut-off reply"}).items():
        if causes := troubles.get(kind):
            yield f"{_counted(sum(causes.values()), name)} {when}:"
            yield from (f"  {count} x {cause}" for cause, count in causes.items())


def _reward(value: float) -> str:
    """Two decimals, and more for a reward that they would round to one digit or none."""
    return f"{value:.2f}" if value == 0 or abs(value) >= 0.1 else f"{value:#.2g}"


def _counted(count: int, name: str) -> str:
    plural = f"{name[:-1]}ies" if name.endswith("y") else f"{name}s"
    return f"{count} {name if count == 1 else plural}"


def describe_score(line: dict[str, Any]) -> str:
    """One line, and for a mix another for each environment."""
    mixed = line["environments"] if len(line["environments"]) > 1 else {}
    return _describe(line) + "".join(f"\n{'':10}{n}: {_describe(s)}" for n, s in mixed.items())


def _describe(score: dict[str, Any]) -> str:
    if score["reward"] is None:
        causes = score.get("troubles", {}).get("failed_episodes", {})
        return "no episode was graded" + "".join(f"; {n} x {cause}" for cause, n in causes.items())
    lost = sum(score["statuses"].values()) - score["episodes"]
    others = f" ({lost} more failed)" if lost else ""
    passes = "".join(
        f", {key} {value:.2f}" for key, value in score.items() if "@" in key and value is not None
    )
    return f"reward {_reward(score['reward'])} over {score['episodes']} episodes{others}{passes}"
