"""Opens a page in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--window-size=1250,1000"),
)
_PROBE = """<script>
Promise.all(drawn).then(async () => { document.title = JSON.stringify(await (async () => { %s })()); });
</script></body>"""


def evaluate(page, script):
    """What the body of an async JavaScript function returns, once the page has drawn its charts."""
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    before, _, after = Path(page).read_text(encoding="utf-8").rpartition("</body>")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        probed = Path(folder, "page.html")
        probed.write_text(before + _PROBE % script + after, encoding="utf-8")
        command = [
            browser,
            *_FLAGS,
            *as_root,
            f"--user-data-dir={folder}/user",
            "--dump-dom",
            probed.as_uri(),
        ]
        dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom, re.DOTALL)[1]))
