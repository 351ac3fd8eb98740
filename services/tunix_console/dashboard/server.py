"""Serves the dashboard's page and data. It is read-only, and listens on loopback only."""

import contextlib
import json
import re
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from tunix_common.errors import InputError
from tunix_console.views.comparison import Comparison, comparison_rows
from tunix_console.views.sources import Source

_VIEWS = ("status", "curves", "timeline", "browse", "episode", "group", "failing_tasks", "runs")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# Even if a model's text were taken for markup, it could neither run a script nor call another host.
_POLICY = "default-src 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'"


class Dashboard(ThreadingHTTPServer):
    """The HTTP server of `tunixctl dashboard`: static files, and each view at `/api/NAME`.

    With several runs, `/` compares them, and `run=N` in a query chooses one by its place.
    """

    request_queue_size = 64

    def __init__(self, sources: Sequence[Source], port: int) -> None:
        self.sources = sources
        self._comparison = Comparison(sources)
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
            ) from error
        self.url = f"http://127.0.0.1:{self.server_port}/"

    def read(self, view: str, arguments: dict[str, str]) -> dict[str, Any] | None:
        if view == "runs":
            self._comparison.refresh()
            report = self._comparison.report()
            return {"runs": report["runs"], **comparison_rows(report)}
        by_place = {str(place): source for place, source in enumerate(self.sources)}
        if (source := by_place.get(arguments.pop("run", "0"))) is None:
            raise InputError(f"`run` must be a number from 0 to {len(self.sources) - 1}.")
        return next(iter(list(source.read(view, arguments))), None)


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard

    def do_GET(self) -> None:
        # Against DNS rebinding: another site could point its own name at loopback, and read the run
        # through the user's browser.
        if not re.fullmatch(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", self.headers["Host"] or ""):
            return self._fail(HTTPStatus.FORBIDDEN, "Open the dashboard as 127.0.0.1 or localhost.")
        url = urlsplit(self.path)
        arguments = dict(parse_qsl(url.query))
        compares = len(self.server.sources) > 1 and "run" not in arguments
        name = url.path.removeprefix("/") or ("compare.html" if compares else "index.html")
        if name.removeprefix("api/") in _VIEWS:
            return self._answer(name.removeprefix("api/"), arguments)
        match = re.fullmatch(rf"\w+\.({'|'.join(_TYPES)})", name)
        if match and (file := resources.files(__package__) / name).is_file():
            return self._send(HTTPStatus.OK, _TYPES[match[1]], file.read_bytes())
        self._fail(HTTPStatus.NOT_FOUND, "There is no such page.")

    def _answer(self, view: str, arguments: dict[str, str]) -> None:
        try:
            item = self.server.read(view, arguments)
        except InputError as error:
            return self._fail(HTTPStatus.BAD_REQUEST, str(error))
        if item is None:
            return self._fail(HTTPStatus.NOT_FOUND, f"There is no such {view}.")
        self._send(HTTPStatus.OK, "application/json", json.dumps(item).encode())

    def _fail(self, status: HTTPStatus, message: str) -> None:
        self._send(status, "text/plain", message.encode(errors="replace"))

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Security-Policy", _POLICY)
            self.send_header("X-Content-Type-Options", "nosniff")
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
