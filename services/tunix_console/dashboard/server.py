"""Serves the dashboard's page and data. It is read-only, and listens on loopback only."""

import contextlib
import json
import re
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from tunix_common.errors import InputError
from tunix_console.views.sources import Source

_VIEWS = ("status", "curves", "timeline", "browse", "episode")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# Even if a model's text were taken for markup, it could neither run a script nor call another host.
_POLICY = "default-src 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'"


class Dashboard(ThreadingHTTPServer):
    """The HTTP server of `tunixctl dashboard`: static files, and each view at `/api/NAME`."""

    request_queue_size = 64

    def __init__(self, source: Source, port: int) -> None:
        self.source = source
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
            ) from error
        self.url = f"http://127.0.0.1:{self.server_port}/"


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard

    def do_GET(self) -> None:
        # Against DNS rebinding: another site could point its own name at loopback, and read the run
        # through the user's browser.
        if not re.fullmatch(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", self.headers["Host"] or ""):
            return self._fail(HTTPStatus.FORBIDDEN, "Open the dashboard as 127.0.0.1 or localhost.")
        url = urlsplit(self.path)
        name = url.path.removeprefix("/") or "index.html"
        if name.removeprefix("api/") in _VIEWS:
            return self._answer(name.removeprefix("api/"), dict(parse_qsl(url.query)))
        match = re.fullmatch(rf"\w+\.({'|'.join(_TYPES)})", name)
        if match and (file := resources.files(__package__) / name).is_file():
            return self._send(HTTPStatus.OK, _TYPES[match[1]], file.read_bytes())
        self._fail(HTTPStatus.NOT_FOUND, "There is no such page.")

    def _answer(self, view: str, arguments: dict[str, str]) -> None:
        try:
            items = list(self.server.source.read(view, arguments))
        except InputError as error:
            return self._fail(HTTPStatus.BAD_REQUEST, str(error))
        if not items:
            return self._fail(HTTPStatus.NOT_FOUND, f"There is no such {view}.")
        self._send(HTTPStatus.OK, "application/json", json.dumps(items[0]).encode())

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
