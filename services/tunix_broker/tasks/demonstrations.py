"""Opens an environment's demonstrations. From there on, the broker treats each as a task."""

from collections import Counter
from typing import Any

from tunix_broker.tasks.sources import Tasks, open_tasks
from tunix_common.config.tasks import TaskSource
from tunix_common.demonstrations import is_episode, trimmed


def open_demonstrations(source: TaskSource, seed: int = 0) -> Tasks:
    """Checks what needs no tokenizer. Each keeps its `origin`, such as `line 7`, for later errors."""
    counts: Counter[str] = Counter()

    def convert(row: dict[str, Any], origin: str) -> dict[str, Any] | None:
        if (kept := trimmed(row)) is None:
            counts["episodes left out, as they failed or have no reply"] += 1
            return None
        if is_episode(row) and row["split"] == "eval":
            counts["episodes of held-out tasks, which this run will train on"] += 1
        return {"origin": origin, **kept}

    demonstrations = open_tasks(source, seed, convert, "demonstration")
    demonstrations.notes += [f"{what}: {count:,}" for what, count in counts.items()]
    return demonstrations
