"""Checks the promise against the witnesses' records and the final weights. It never opens run.db.

The promise is for the healthy tasks. Of the bad ones, none may be trained, and each must be reported.
"""

from collections import Counter, defaultdict

import numpy as np
import orbax.checkpoint as ocp

from tests.chaos.witnesses import digest
from tests.support.runs import read_lines

TARGETS_EACH = 2
"""An episode has two turns of one token."""


class Audit:
    def __init__(self, cluster):
        self.config, self.steps, self._held_up = cluster.config, cluster.steps, cluster.held_up
        self.records = defaultdict(list)
        lines = [line for path in cluster.records.iterdir() for line in read_lines(path)]
        for line in sorted(lines, key=lambda line: line["time"]):
            self.records[line["kind"]].append(line)
        cursed = cluster.curses.tasks
        self.bad_groups = {x["group"] for x in self.records["began"] if x["task"]["id"] in cursed}
        for kind, records in self.records.items():
            self.records[kind] = [x for x in records if x.get("group") not in self.bad_groups]
        self.began = {line["mark"]: line for line in self.records["began"]}
        self.history = self._history_of_the_final_weights()
        self.step_of = {mark: line["step"] for line in self.history for mark in line["marks"]}

    def _history_of_the_final_weights(self):
        """Follows the trainers' hashes back from the checkpoint on disk, a step at a time."""
        (folder,) = self.config.run_dir.glob(f"checkpoints/*/{self.steps}/params")
        reader = ocp.PyTreeCheckpointer()
        names = reader.metadata(folder).item_metadata.tree
        as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        weights = digest(reader.restore(folder, restore_args=as_numpy))
        by_result = {(line["step"], line["after"]): line for line in self.records["applied"]}
        history = []
        for step in range(self.steps, 0, -1):
            history.insert(0, by_result[step, weights])
            weights = history[0]["before"]
        return history

    def check_everything(self):
        self.check_each_group_is_trained_once()
        self.check_steps_that_were_taken_again_agree()
        self.check_no_acknowledged_episode_is_played_again()
        self.check_staleness()
        self.check_metrics()

    def check_each_group_is_trained_once(self):
        targets = Counter(mark for line in self.history for mark in line["marks"])
        assert set(targets.values()) == {TARGETS_EACH}
        assert targets.keys() <= {line["mark"] for line in self.records["ended"]}
        groups = {line["group"] for line in self.began.values()}
        assert len(groups) == self.steps * self.config.pipeline.groups_per_step
        assert sorted(_place(self.began[mark]) for mark in targets) == [
            (group, index)
            for group in sorted(groups)
            for index in range(self.config.rollout.group_size)
        ]
        assert len({(self.began[m]["group"], step) for m, step in self.step_of.items()}) == len(
            groups
        )
        # No task went to two groups, and no group had two tasks.
        pairs = {(line["group"], line["task"]["id"]) for line in self.began.values()}
        assert len(pairs) == len({task for _, task in pairs}) == len(groups)

    def check_steps_that_were_taken_again_agree(self):
        results = {(line["step"], line["after"]) for line in self.records["applied"]}
        assert len(results) == self.steps

    def check_no_acknowledged_episode_is_played_again(self):
        first = {}
        for line in self.records["acknowledged"]:
            first.setdefault(_place(line), line)
        # A fault can swallow a receipt. With none on record, the checks below would pass unseen.
        assert len(first) > len(self.step_of) / 2
        leases = defaultdict(list)
        for line in self.records["leased"]:
            for index in line["indices"]:
                leases[line["group"], index].append(line)
        submitted = {(*_place(line), line["lease"]): line for line in self.records["submitted"]}
        for place, receipt in first.items():
            assert submitted[(*place, receipt["lease"])]["mark"] in self.step_of
            assert max(line["lease"] for line in leases[place]) == receipt["lease"]
        for line in self.began.values():
            if (receipt := first.get(_place(line))) and line["time"] > receipt["time"]:
                # Only a process that was frozen or cut off can still act on an old request.
                stale = [old for old in leases[_place(line)] if old["lease"] < receipt["lease"]]
                assert {line["pid"], *(old["pid"] for old in stale)} & self._held_up, line

    def check_staleness(self):
        bound = self.config.pipeline.max_staleness
        versions = {line["mark"]: line["versions"] for line in self.records["submitted"]}
        made = {0: 0}
        for line in self.records["applied"]:
            made.setdefault(line["step"], line["time"])
        for mark, step in self.step_of.items():
            assert len(versions[mark]) == TARGETS_EACH
            assert all(0 <= step - 1 - version <= bound for version in versions[mark])
            # By the environment's and the trainer's clocks alone.
            assert self.began[mark]["time"] > made[max(step - 1 - bound, 0)]

    def check_metrics(self):
        metrics = read_lines(self.config.run_dir / "metrics.jsonl")
        assert [(line["step"], line["episodes"]) for line in metrics] == [
            (line["step"], len(set(line["marks"]))) for line in self.history
        ]
        failed = sum(sum(line["troubles"]["failed_groups"].values()) for line in metrics)
        assert failed == len(self.bad_groups)

    def summary(self):
        return (
            f"{self.steps} steps and {len(self.step_of)} episodes are in the final weights; "
            f"{len(self.records['applied']) - self.steps} steps were computed again, and "
            f"{len(self.began) - len(self.step_of)} unacknowledged attempts were dropped; "
            f"{len(self.bad_groups)} groups had bad tasks"
        )


def _place(line):
    return line["group"], line["index"]
