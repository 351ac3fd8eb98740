"""Gives each episode a Chromium of its own, in a thread of its own.

BrowserGym keeps one Playwright for the process, which only the thread that made it may use. It also
starts a second browser for its chat window, and cannot be told where that one's program is. Here it is
handed a stand-in that leads each thread to its own browser.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import psutil

from tunix_common.errors import InputError
from tunix_common.workloads.checks import require

_QUIET = ["--disable-background-networking", "--disable-component-update"]


class _ThisThread(threading.local):
    """Replaces BrowserGym's global Playwright, and its `chromium`, with each thread's own."""

    selectors: Any
    launch: Callable[..., Any]

    @property
    def chromium(self) -> "_ThisThread":
        return self


_playwright = _ThisThread()


class Chromium:
    """One episode's browser, and the one thread in which all calls to it must run."""

    def __init__(self, program: str | None) -> None:
        """With no `program`, it is the build that Playwright has downloaded."""
        self._program = program
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[Any] | None = None
        self._driver: Any = None
        self._browser: Any = None
        self._process: psutil.Process | None = None

    def call(self, function: Callable[[], Any]) -> Any:
        """Runs BrowserGym's code in this browser's thread."""
        self._running = self._thread.submit(self._with_driver, function)
        return self._running.result()

    def close(self, tidy: Callable[[], Any] | None) -> None:
        """`tidy` runs first, unless the browser is busy and has to be killed."""
        is_busy = self._running is not None and not self._running.done()
        if is_busy and self._process:
            with contextlib.suppress(psutil.Error):
                self._process.kill()
        try:
            self._thread.submit(self._stop, None if is_busy else tidy).result()
        finally:
            self._thread.shutdown(wait=False)

    def launch(self, **options: Any) -> Any:
        if self._browser is None:
            options["args"] = [*options.get("args", ()), *_QUIET]
            try:
                browser = self._driver.chromium.launch(executable_path=self._program, **options)
            except require("playwright.sync_api", "browser").Error as error:
                raise InputError(
                    f"Chromium does not start: {error.message.splitlines()[0]}. Install it, as with "
                    "`apt-get install chromium`, or give its path as `chromium` in `args`."
                ) from error
            listed = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")
            (pid,) = (one["id"] for one in listed["processInfo"] if one["type"] == "browser")
            self._browser = browser
            # Look only among our descendants. A browser in its own container reports a process id
            # from another namespace, which here may belong to an unrelated process.
            self._process = next((p for p in psutil.Process().children(True) if p.pid == pid), None)
        return self._browser

    def _with_driver(self, function: Callable[[], Any]) -> Any:
        if self._driver is None:
            require("browsergym.core", "browser")._set_global_playwright(_playwright)
            self._driver = require("playwright.sync_api", "browser").sync_playwright().start()
            _playwright.selectors, _playwright.launch = self._driver.selectors, self.launch
        return function()

    def _stop(self, tidy: Callable[[], Any] | None) -> None:
        if self._driver is None:
            return
        try:
            if tidy:
                tidy()
        finally:
            self._driver.stop()  # It closes its browser.
