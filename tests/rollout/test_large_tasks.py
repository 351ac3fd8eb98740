"""The episodes of a group share their task's text, and cannot see each other's changes to it."""

import json
import weakref

from tunix_common.user_code.tasks import SharedTask


def test_episodes_share_the_text_and_not_the_containers():
    task = {"files": [{"text": "x" * 1000}]}
    first, second = (SharedTask.of(json.dumps(task)) for _ in range(2))
    one, other = first.copy(), second.copy()
    assert one["files"][0]["text"] is other["files"][0]["text"]
    one["files"][0].clear()
    assert other == second.copy() == task

    shared = weakref.ref(first)
    del first, second
    assert shared() is None
