"""Prints an episode for a person to read."""

import re
from typing import Any

from rich.console import Console
from rich.text import Text

from tunix_broker.monitoring.transcript import NOTE, transcript

_STYLES = {NOTE: "yellow", "system": "dim", "user": "cyan", "assistant": "green", "tool": "magenta"}


def plain_console() -> Console:
    """A console that prints text as it is, since a model may write what looks like markup."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def show_episode(console: Console, episode: dict[str, Any]) -> None:
    when = f"step {episode['step']}" if episode["step"] else "not trained"
    if episode["split"] == "eval":
        when = f"evaluation after step {episode['evaluation']}"
    outcome = episode["error"] if episode["reward"] is None else f"reward {episode['reward']:g}"
    name = f"{episode['environment']}, group {episode['group']}, episode {episode['index']}"
    console.print(printable(f"{name} ({when}): {episode['status']}, {outcome}"), style="bold")
    for message in transcript(episode):
        show_message(console, message)
    console.print()


def show_message(console: Console, message: dict[str, Any]) -> None:
    role = printable(str(message.get("role")))
    content = printable(str(message.get("content"))).replace("\n", "\n" + " " * 12)
    console.print(Text.assemble((f"{role:>10}  ", _STYLES.get(role, "")), content))


def printable(text: str) -> str:
    """Spells out the characters that a terminal would act on, or could not encode."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)
