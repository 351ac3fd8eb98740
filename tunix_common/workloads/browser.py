"""Web tasks through BrowserGym: MiniWoB++, WebArena and their relatives."""

import importlib.util
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunix_common.agents.reasoning import split_thought
from tunix_common.environments import BaseTaskEnv, EnvStepResult
from tunix_common.errors import InputError
from tunix_common.workloads.checks import check_counts, column, require, trial_instance
from tunix_common.workloads.chromium import Chromium

# BrowserGym's `upload_file` is left out, since it would read this machine's files.
_ACTIONS = (
    *("click", "dblclick", "hover", "fill", "clear", "press", "focus", "select_option", "scroll"),
    *("drag_and_drop", "noop", "send_msg_to_user", "report_infeasible"),
    *("goto", "go_back", "go_forward", "new_tab", "tab_focus", "tab_close"),
)
_USUAL_ACTIONS = ("click", "fill", "select_option", "press", "scroll", "send_msg_to_user")


class BrowserEnvironment(BaseTaskEnv):
    """A web task from BrowserGym, played in a Chromium of the episode's own.

    A task has an `env_id`, such as `miniwob.click-button` or `webarena.310`, and may have a `seed`.
    The model sees the page's accessibility tree, cut to `max_page` characters, and replies with one
    of `actions`, such as `click('12')`. The reward is the benchmark's. Needs the `browser` extra.

    The last allowed call in a reply is made, its arguments must be literals, and nothing else in
    the reply is run. `chromium` is the browser's program: by default the one on the PATH, or else
    Playwright's own.
    """

    _page: Any = None

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        actions: Sequence[str] = _USUAL_ACTIONS,
        chromium: str | None = None,
        max_steps: int = 10,
        max_page: int = 20_000,
        **kwargs: Any,
    ) -> None:
        check_counts(max_steps=max_steps, max_page=max_page)
        if not actions or not set(actions) <= set(_ACTIONS):
            raise InputError(f"`actions` must list some of {', '.join(_ACTIONS)}; found {actions}.")
        super().__init__(task, max_steps=max_steps, **kwargs)
        self._allowed, self._max_page = actions, max_page
        self._chromium = Chromium(chromium or shutil.which("chromium"))

    @classmethod
    def start_host(cls, args: dict[str, Any]) -> None:
        require("browsergym.core", "browser")
        if trial := trial_instance(cls, args):
            try:
                trial._chromium.call(trial._chromium.launch)
            finally:
                trial.close()

    def _initial_observation(self) -> str:
        env_id = str(column(self.task, "env_id")).removeprefix("browsergym/")
        _register(env_id.partition(".")[0])
        highlevel = require("browsergym.core.action.highlevel", "browser")
        self._actions = highlevel.HighLevelActionSet(["chat", "infeas", "bid", "nav", "tab"])
        self._page = require("gymnasium", "browser").make(
            f"browsergym/{env_id}", action_mapping=self._to_code, disable_env_checker=True
        )
        # BrowserGym seeds NumPy's old generator, which takes 32 bits.
        seed = int(self.task.get("seed", self.seed)) % 2**32
        seen, _ = self._chromium.call(lambda: self._page.reset(seed=seed))
        forms = "\n".join(self._actions.action_set[name].signature for name in self._allowed)
        return (
            f"Reply with one of these actions. A bid is the text in brackets, as in click('12').\n"
            f"{forms}\n\nGoal: {seen['goal']}\n\n{self._describe(seen)}"
        )

    def _step_impl(self, action: Any) -> EnvStepResult:
        seen, reward, *ends, _ = self._chromium.call(lambda: self._page.step(str(action)))
        return EnvStepResult(self._describe(seen), reward, any(ends))

    def close(self) -> None:
        # BrowserGym's own `close` fails on finding that its two browsers are one.
        task = self._page and self._page.unwrapped.task
        self._chromium.close(task.teardown if task else None)

    def _to_code(self, reply: str) -> str:
        """Turns a reply into the Python code that BrowserGym executes.

        That is only ever one allowed action with literal arguments, so the model cannot run code.
        """
        parser = require("browsergym.core.action.parsers", "browser").highlevel_action_parser
        matches = parser.search_string(split_thought(reply)[1]).as_list()
        found = [call for match in matches for call in match if call[0] in self._allowed]
        if not found:
            raise ValueError(f"the reply calls none of {', '.join(self._allowed)}.")
        name, arguments = found[-1]
        urls = [str(getattr(argument, "value", argument)) for argument in arguments]
        if name == "goto" and not all(url.startswith(("http://", "https://")) for url in urls):
            raise ValueError("goto takes an http or https URL.")
        return f"{self._actions.python_includes}\n{name}({', '.join(map(repr, arguments))})\n"

    def _describe(self, seen: dict[str, Any]) -> str:
        flatten = require("browsergym.utils.obs", "browser").flatten_axtree_to_str
        tree = flatten(seen["axtree_object"])
        lines = [tree[: self._max_page]]
        if len(tree) > self._max_page:
            lines.append("[The page goes on.]")
        if seen["url"].startswith("http"):
            lines.insert(0, f"URL: {seen['url']}")
        if len(titles := seen["open_pages_titles"]) > 1:
            lines.insert(
                0, "Tabs: " + ", ".join(f"{n} {title!r}" for n, title in enumerate(titles))
            )
        if error := seen["last_action_error"]:
            lines.insert(0, f"Error: {error.splitlines()[0]}")
        return "\n".join(lines)


def _register(benchmark: str) -> None:
    """Importing a benchmark's package tells Gymnasium of its tasks."""
    try:
        importlib.import_module(f"browsergym.{benchmark}")
    except ImportError as error:
        raise InputError(f"{error}. Run: pip install browsergym-{benchmark}") from error
    if benchmark == "miniwob" and (pages := importlib.util.find_spec("miniwob")):
        folder = Path(str(pages.origin)).with_name("html") / "miniwob"
        os.environ.setdefault("MINIWOB_URL", f"{folder.as_uri()}/")
