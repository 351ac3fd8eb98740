"""Where tasks come from, and the order in which they are played."""

from tunix_broker.tasks.mix import Mix
from tunix_broker.tasks.sources import Tasks, open_tasks

__all__ = ["Mix", "Tasks", "open_tasks"]
