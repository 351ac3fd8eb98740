"""The queries behind metrics, `tunixctl status` and the dashboard. None writes, or reads a body."""

import json
from collections.abc import Container, Iterator
from typing import Any, Literal

from tunix_broker.store.database import Database
from tunix_broker.store.records import Row

Series = Literal["steps", "evaluations"]
"""The two kinds of thing that end with a line of metrics."""
Split = Literal["train", "eval"]
Order = Literal["newest", "slowest", "best", "worst"]

_FIGURES = "SELECT episodes.*, environment FROM groups JOIN episodes ON group_id = groups.id"
# CROSS JOIN makes SQLite go through the episodes in their own order, so that a LIMIT ends it early.
_EPISODES = "episodes CROSS JOIN groups ON group_id = groups.id"
_BY_GROUP = "groups CROSS JOIN episodes ON group_id = groups.id"
_SUMMARY = f"""SELECT episodes.id, environment, group_id AS "group", idx AS "index", status, reward,
                      advantage, step, evaluation, turns, tokens, seconds, started, episodes.ended
               FROM {_EPISODES}"""
_IN_STEP_AND_SPLIT = """(:step IS NULL OR step = :step OR evaluation = :step)
                        AND (:split IS NULL OR (evaluation IS NULL) = (:split = 'train'))"""
# `group_failure` is set on the last episode of a failed group, so that the group counts once.
_TROUBLES = f"""SELECT status, reward, error, troubles,
                       CASE WHEN state = 'failed' AND episodes.id =
                                 (SELECT max(id) FROM episodes WHERE group_id = groups.id)
                       THEN (SELECT status || ': ' || error FROM episodes
                             WHERE group_id = groups.id AND reward IS NULL ORDER BY id DESC)
                       END AS group_failure
                FROM {_EPISODES}"""
# An episode's outcome is settled once it is stored, or if its group is scored, once that has ended.
_SETTLED_SINCE = f"""episodes.id IN (
    SELECT episodes.id FROM {_EPISODES} WHERE NOT is_scored AND episodes.id > coalesce(
        (SELECT id FROM episodes WHERE ended <= :since ORDER BY id DESC LIMIT 1), 0)
    UNION ALL
    SELECT episodes.id FROM {_BY_GROUP} WHERE is_scored AND groups.ended > :since)"""
_ORDERS = {
    "newest": "episodes.id DESC",
    "slowest": "seconds DESC, episodes.id DESC",
    "best": "reward DESC, episodes.id DESC",
    "worst": "reward NULLS LAST, episodes.id DESC",
}


class Reports:
    """Read as `RunStore.reports`. An episode's `id` counts the episodes in the order of their ends."""

    def __init__(self, db: Database) -> None:
        self._db = db

    # Lines of metrics

    def step_metrics(self, step: int) -> dict[str, Any] | None:
        text = self._db.value("SELECT metrics FROM steps WHERE step = ?", step)
        return json.loads(text) if text else None

    def lines_after(self, series: Series, step: int) -> Iterator[tuple[int, str]]:
        """Each later step and its metrics as JSON, up to the first that has none yet."""
        # A query for each, so that none stays open while the caller works.
        query = f"SELECT step, metrics FROM {series} WHERE step > ? ORDER BY step LIMIT 1"
        while (rows := self._db.rows(query, step)) and rows[0]["metrics"]:
            step = rows[0]["step"]
            yield step, rows[0]["metrics"]

    def last_metrics(self, series: Series, count: int) -> list[dict[str, Any]]:
        """Oldest first."""
        query = f"SELECT metrics FROM {series} WHERE metrics IS NOT NULL ORDER BY step DESC LIMIT ?"
        return [json.loads(text) for text in reversed(self._db.column(query, count))]

    def evaluation_metrics(self, step: int) -> dict[str, Any] | None:
        text = self._db.value("SELECT metrics FROM evaluations WHERE step = ?", step)
        return json.loads(text) if text else None

    def evaluation_rewards(self) -> list[Row]:
        query = """SELECT step, json_extract(metrics, '$.reward') AS reward FROM evaluations
                   WHERE metrics IS NOT NULL ORDER BY step"""
        return self._db.rows(query)

    def best_step(self, among: Container[int]) -> int | None:
        """The one with the highest held-out reward, if any has one. Of equals, the latest."""
        scores = [
            (row["reward"], row["step"])
            for row in self.evaluation_rewards()
            if row["reward"] is not None and row["step"] in among
        ]
        return max(scores)[1] if scores else None

    # Times. Each is 0 if the event has not happened.

    def began_at(self) -> float:
        """When the run's first broker started."""
        return self._db.value("SELECT min(time) FROM configs") or 0.0

    def first_group_started_at(self) -> float:
        return self._db.value("SELECT min(started) FROM groups") or 0.0

    def last_episode_ended_at(self) -> float:
        return self._db.value("SELECT max(ended) FROM episodes") or 0.0

    def closed_at(self, step: int) -> float:
        return self._db.value("SELECT closed FROM steps WHERE step = ?", step) or 0.0

    def published_at(self, step: int) -> float:
        metrics = self.step_metrics(step)
        return metrics["time"] if metrics else 0.0

    # What the figures of a step or an evaluation are computed from

    def trained_episodes(self, step: int) -> list[Row]:
        """The step's graded episodes."""
        return self._db.rows(f"{_FIGURES} WHERE step = ? AND advantage IS NOT NULL", step)

    def evaluated_episodes(self, step: int) -> list[Row]:
        query = """SELECT episodes.*, environment, NULL AS group_failure
                   FROM groups JOIN episodes ON group_id = groups.id WHERE evaluation = ?"""
        return self._db.rows(query, step)

    def generated_since(self, since: float) -> list[Row]:
        """The training episodes, of any status, that were settled after this time."""
        last_of_group = "SELECT max(id) FROM episodes AS e WHERE e.group_id = groups.id"
        query = f"""SELECT episodes.*, environment, state, episodes.id = ({last_of_group}) AS is_last
                    FROM {_EPISODES} WHERE {_SETTLED_SINCE} AND evaluation IS NULL"""
        return self._db.rows(query, since=since)

    def troubled_since(self, since: float) -> Iterator[Row]:
        """Of the training episodes settled after this time, those in which anything went wrong."""
        query = f"""{_TROUBLES} WHERE {_SETTLED_SINCE} AND evaluation IS NULL
                    AND (reward IS NULL OR troubles IS NOT NULL OR state = 'failed')"""
        return self._db.execute(query, since=since)

    def micro_batch_totals(self, step: int) -> Row:
        query = """SELECT count(*) AS count, total(rows * length) AS slots, total(tokens) AS tokens,
                          total(unshared) AS unshared
                   FROM micro_batches WHERE step = ?"""
        return self._db.rows(query, step)[0]

    def groups_trained(self, up_to_step: int) -> dict[str, int]:
        """By environment."""
        query = "SELECT environment, count(*) FROM groups WHERE step <= ? GROUP BY environment"
        return {row[0]: row[1] for row in self._db.rows(query, up_to_step)}

    # What a step waited for. Each gives the last episode of a group that had ended by `time`.

    def last_to_hold_open(self, step: int, time: float) -> Row | None:
        """Among the groups that could keep this step from closing."""
        condition = "step = ? OR state IN ('failed', 'filtered') OR evaluation = 0"
        return self._last_to_end(time, condition, step)

    def last_to_end_besides(self, group: int, time: float) -> Row | None:
        return self._last_to_end(time, "group_id != ?", group)

    def _last_to_end(self, time: float, condition: str, value: int) -> Row | None:
        columns = """episodes.id, idx, group_id, environment, version, state, started, groups.ended,
                     is_scored, episodes.ended AS played"""
        chosen = f"groups.ended <= ? AND ({condition})"
        query = (
            f"SELECT {columns} FROM {_EPISODES} WHERE {chosen} ORDER BY episodes.id DESC LIMIT 1"
        )
        if not (rows := self._db.rows(query, time, value)):
            return None
        # Scoring takes its own time, so a group that was played earlier may have ended later.
        query = f"""SELECT {columns} FROM {_BY_GROUP} WHERE {chosen} AND is_scored AND groups.ended > ?
                    ORDER BY groups.ended DESC, episodes.id DESC LIMIT 1"""
        return (self._db.rows(query, time, value, rows[0]["ended"]) or rows)[0]

    def times_of(self, group: int) -> Row:
        """When a group that is being scored was `started`, and when it was `played` to its end."""
        query = (
            f"SELECT started, max(episodes.ended) AS played FROM {_BY_GROUP} WHERE groups.id = ?"
        )
        return self._db.rows(query, group)[0]

    # Episodes for people to look at. A summary has the columns of `_SUMMARY`.

    def episode_ids(self, step: int | None, split: str | None, last: int | None) -> list[int]:
        """Oldest first. None sets no condition."""
        query = f"""SELECT episodes.id FROM episodes JOIN groups ON group_id = groups.id
                    WHERE {_IN_STEP_AND_SPLIT} ORDER BY episodes.id DESC LIMIT :limit"""
        limit = -1 if last is None else last
        return self._db.column(query, step=step, split=split, limit=limit)[::-1]

    def episode_ids_during(self, start: float, end: float) -> list[int]:
        """In the order in which their groups started."""
        query = f"""SELECT episodes.id FROM {_EPISODES}
                    WHERE episodes.ended > ? AND started < ? ORDER BY started, idx"""
        return self._db.column(query, start, end)

    def episode_figures(self, id: int) -> Row:
        query = f"""SELECT episodes.*, environment, evaluation, step FROM {_EPISODES}
                    WHERE episodes.id = ?"""
        return self._db.rows(query, id)[0]

    def summary(self, id: int) -> Row | None:
        return next(iter(self._db.rows(f"{_SUMMARY} WHERE episodes.id = ?", id)), None)

    def summaries_of_group(self, group: int) -> list[Row]:
        """The highest reward first, and those that failed last."""
        order = "reward DESC, advantage DESC, idx"
        return self._db.rows(f"{_SUMMARY} WHERE group_id = ? ORDER BY {order}", group)

    def summaries_during(self, start: float, end: float) -> list[Row]:
        """Slowest first."""
        during = "episodes.ended > ? AND episodes.ended - seconds < ?"
        return self._db.rows(f"{_SUMMARY} WHERE {during} ORDER BY seconds DESC", start, end)

    def summaries(
        self,
        *,
        step: int | None,
        split: Split | None,
        environment: str | None,
        status: str | None,
        order: Order,
        limit: int,
        offset: int,
    ) -> list[Row]:
        """None sets no condition."""
        query = f"""{_SUMMARY} WHERE {_IN_STEP_AND_SPLIT}
                    AND (:environment IS NULL OR environment = :environment)
                    AND (:status IS NULL OR status = :status)
                    ORDER BY {_ORDERS[order]} LIMIT :limit OFFSET :offset"""
        return self._db.rows(
            query,
            step=step,
            split=split,
            environment=environment,
            status=status,
            limit=limit,
            offset=offset,
        )

    # Tasks

    def hardest_tasks(
        self, *, part: str | None, passing: float, window: int, limit: int, only_held_out: bool
    ) -> list[Row]:
        """The tasks that were played twice or more, among the groups of the last `window` episodes.

        It gives `limit` training tasks and as many held-out ones. Those that `never_passed` lead, the
        most often played first. An episode passes if its reward, or that `part` of it, reaches
        `passing`. Each row also has the totals over all tasks.
        """
        # Format 1 has no digests, so there a task is known by its text.
        columns = self._db.column("SELECT name FROM pragma_table_info('groups')")
        task = "task_json" if "task_json" in columns else "task"
        of_part = "(SELECT total(value) FROM json_each(reward_parts) WHERE key = :part)"
        query = f"""
            WITH by_group AS (
                SELECT group_id, count(*) AS played, count(reward) AS graded, total(reward) AS sum,
                       max(CASE WHEN reward IS NOT NULL THEN {of_part if part else "reward"} END) AS best
                FROM episodes
                WHERE group_id >= coalesce((SELECT group_id FROM episodes
                                            WHERE id = (SELECT max(id) FROM episodes) - :window), 0)
                GROUP BY group_id),
            by_task AS (
                SELECT environment, evaluation IS NOT NULL AS held_out, max(groups.id) AS last_group,
                       sum(played) AS episodes, sum(played - graded) AS errors, max(best) AS best,
                       total(sum) / nullif(sum(graded), 0) AS reward, max(on_disk) AS on_disk,
                       coalesce(max(best) < :passing, 1) AS never_passed
                FROM by_group CROSS JOIN groups ON group_id = groups.id
                WHERE ended IS NOT NULL AND (evaluation IS NOT NULL OR NOT :only_held_out)
                GROUP BY environment, held_out, {task} HAVING sum(played) > 1),
            ranked AS (
                SELECT *, count(*) OVER () AS tasks, sum(never_passed) OVER () AS failing_tasks,
                       row_number() OVER (PARTITION BY held_out ORDER BY never_passed DESC,
                                          episodes DESC, reward, last_group) AS rank
                FROM by_task)
            SELECT * FROM ranked WHERE rank <= :limit ORDER BY held_out, rank"""
        return self._db.rows(
            query,
            part=part,
            passing=passing,
            window=window,
            limit=limit,
            only_held_out=only_held_out,
        )
