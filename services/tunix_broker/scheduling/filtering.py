"""Notices when the filter lets nothing through, so that a run cannot refill its step for ever."""

from collections import Counter
from collections.abc import Sequence

from tunix_common.config import RunConfig


class FilteredGroups:
    """The groups that were filtered out since the last one that was kept."""

    def __init__(self, config: RunConfig) -> None:
        self._filter = config.train.filter
        self._patience = config.train.filter_patience or max(
            16 * config.pipeline.groups_per_step, 64
        )
        self._causes: Counter[str] = Counter()

    def add(self, environment: str, rewards: Sequence[float]) -> None:
        equal = min(rewards) == max(rewards)
        cause = f"every reward is {rewards[0]:g}" if equal else "the rewards differ"
        self._causes[f"{environment}: {cause}"] += 1

    def clear(self) -> None:
        self._causes.clear()

    @property
    def too_many(self) -> bool:
        return self._causes.total() >= self._patience

    def explain(self, published: int) -> str | None:
        """Says why a run that has nothing left to train fell short, if the filter is why."""
        if not (self.too_many or (self._causes and published == 0)):
            return None
        lines = "".join(f"\n  {count} x {cause}" for cause, count in self._causes.most_common(5))
        saved = f"The checkpoint of step {published} is saved. " if published else ""
        return (
            f"The last {self._causes.total()} groups were all filtered out by `{self._filter}`:"
            f"{lines}\n{saved}Are the tasks too easy or too hard for the model? "
            "To try for longer, raise train.filter_patience."
        )
