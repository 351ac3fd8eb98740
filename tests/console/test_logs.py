"""A service's log stays within its cap, and still ends with the service's last words."""

import sys

from tunix_console.local import logs
from tunix_console.local.processes import Process


def test_a_service_that_prints_without_end_fills_two_files(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_FILE_BYTES", 2**17)
    monkeypatch.setattr(logs, "_LAST_OUTPUT_SECONDS", None)
    script = "import sys; print('x' * 2**23); sys.exit('last words')"
    process = Process("host", "environment", "", [sys.executable, "-c", script], tmp_path / "a.log")
    process.start()
    process.child.wait()
    assert process.explain_exit().endswith("xxx\n  last words")
    process.kill()
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes.keys() == {"a.log", "a.log.1"} and max(sizes.values()) <= 2**17
