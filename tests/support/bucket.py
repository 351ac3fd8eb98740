"""A stand-in for Cloud Storage on loopback: resumable uploads, metadata and ranged downloads.

It runs in a thread of its client's process, so a client that waits for it with the GIL held hangs.
"""

import base64
import contextlib
import functools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow.fs


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        url, body = urlsplit(self.path), self._body()
        if self.server.refusing:
            return self._answer(403, b'{"error": {"code": 403, "message": "no access"}}')
        name = parse_qs(url.query).get("name", [None])[0] or json.loads(body)["name"]
        key = f"{url.path.split('/')[-2]}/{name}"
        self.server.uploads[key] = b""
        session = base64.urlsafe_b64encode(key.encode()).decode()
        self._answer(200, b"{}", Location=f"{self.server.url}/session/{session}")

    def do_PUT(self):
        key = base64.urlsafe_b64decode(urlsplit(self.path).path.rpartition("/")[2]).decode()
        self.server.uploads[key] += self._body()
        if self.headers["Content-Range"].endswith("/*"):
            return self._answer(308, b"", Range=f"bytes=0-{len(self.server.uploads[key]) - 1}")
        self.server.objects[key] = self.server.uploads.pop(key)
        self._describe(key)

    def do_GET(self):
        url = urlsplit(self.path)
        bucket, _, name = url.path.partition("/b/")[2].partition("/o/")
        if (content := self.server.objects.get(key := f"{bucket}/{unquote(name)}")) is None:
            return self._answer(404, b'{"error": {"code": 404, "message": "no such object"}}')
        if "alt=media" not in url.query:
            return self._describe(key)
        first, last = re.fullmatch(
            r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-"
        ).groups()
        part = content[int(first) : int(last) + 1 if last else None]
        place = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
        self._answer(206, part, **{"Content-Range": place})

    def _describe(self, key):
        bucket, _, name = key.partition("/")
        size = str(len(self.server.objects[key]))
        metadata = {"bucket": bucket, "name": name, "size": size, "generation": "1"}
        self._answer(200, json.dumps(metadata).encode())

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"] or 0))

    def _answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def bucket():
    """Points this process's `gs://` at the stand-in. Use it only under `offline.sh`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.uploads, server.refusing = {}, {}, False
        server.url = f"http://127.0.0.1:{server.server_port}"
        # Anonymous, so that the client looks for no credentials.
        client = functools.partial(
            pyarrow.fs.GcsFileSystem,
            anonymous=True,
            scheme="http",
            endpoint_override=f"127.0.0.1:{server.server_port}",
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with mock.patch.object(pyarrow.fs, "GcsFileSystem", client):
            yield server
        server.shutdown()
