"""Prints an episode for a person to read."""

from collections.abc import Collection, Iterator
from typing import Any

from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.text import Text

from tunix_common.episodes import IGNORED
from tunix_common.terminal import printable
from tunix_common.transcript import NOTE, transcript
from tunix_common.user_code.conversion import to_text

_STYLES = {NOTE: "yellow", "system": "dim", "user": "cyan", "assistant": "green", "tool": "magenta"}


class _PlainConsole(Console):
    def render(self, renderable: Any, options: ConsoleOptions | None = None) -> Iterator[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=printable(segment.text))


def plain_console() -> Console:
    """A console that obeys neither markup nor escape codes, since a model may write either."""
    return _PlainConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)


def show_episode(console: Console, episode: dict[str, Any]) -> None:
    when = f"step {episode['step']}" if episode["step"] else "not trained"
    if episode["split"] == "eval":
        when = f"evaluation after step {episode['evaluation']}"
    outcome = episode["error"] if episode["reward"] is None else f"reward {episode['reward']:g}"
    name = f"{episode['environment']}, group {episode['group']}, episode {episode['index']}"
    console.print(printable(f"{name} ({when}): {episode['status']}, {outcome}"), style="bold")
    if episode["task"] is None:
        console.print("Its messages were dropped, under episodes.keep_steps.", style="dim")
    for message in transcript(episode):
        show_message(console, message)
    console.print()


def about_ignored(count: str) -> str:
    """The warning for one of an episode's counts whose name begins with `IGNORED`."""
    return (
        f"a program asks for its own `{count.removeprefix(IGNORED)}`, which is ignored: replies must "
        "be sampled from the distribution that is trained."
    )


def doubt_about_parts(names: Collection[str]) -> str | None:
    """A warning for a reward whose parts look like verl's, where all but `score` are only logged."""
    if "score" not in names or len(names) == 1:
        return None
    others = ", ".join(f"`{name}`" for name in names if name != "score")
    return printable(
        f"the reward has `score` beside {others}, and all of its parts are added up. If only "
        "`score` is meant to be paid, return it alone."
    )


def show_message(console: Console, message: dict[str, Any]) -> None:
    role = printable(str(message.get("role")))
    lines = [str(message.get("content"))]
    if isinstance(calls := message.get("tool_calls"), list):
        lines = [*filter(None, lines), *map(_call_text, calls)]
    content = printable("\n".join(lines)).replace("\n", "\n" + " " * 12)
    console.print(Text.assemble((f"{role:>10}  ", _STYLES.get(role, "")), content))


def _call_text(call: Any) -> str:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"calls {name} with {to_text(arguments)}"
    return f"calls {to_text(call)}"
