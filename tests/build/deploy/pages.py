"""Run a script in a page of headless Chromium, served from a folder on loopback as any static server would."""

import contextlib
import functools
import json
import os
import queue
import tempfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from modelport.backends.web.browser import headless
from modelport.backends.web.emulator import find_chromium

PAGE = """<!doctype html><meta charset="utf-8"><script type="module">
const result = await (async () => { %s })().catch((error) => ({ error: String(error) }));
await fetch("/", { method: "POST", body: JSON.stringify(result) });
</script>"""
# Both libraries would otherwise fetch from the internet.
TRANSFORMERS = """
const { env, pipeline, AutoModel, AutoTokenizer } = await import("/js/@huggingface/transformers/dist/transformers.js");
Object.assign(env, { allowRemoteModels: false, allowLocalModels: true, useBrowserCache: false });
env.backends.onnx.wasm.wasmPaths = "/wasm/";
"""


def add_transformers(site):
    if not (named := os.environ.get("MODELPORT_NODE_MODULES")):
        pytest.skip("needs MODELPORT_NODE_MODULES, with @huggingface/transformers")
    own = Path(named, "@huggingface/transformers/node_modules/onnxruntime-web")
    (site / "js").symlink_to(named)
    (site / "wasm").symlink_to((own if own.exists() else Path(named, "onnxruntime-web")) / "dist")


def in_page(site, script):
    """What the script returns."""
    results = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            results.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def handle(self):
            with contextlib.suppress(ConnectionError):  # It hangs up on a file once it knows its size.
                super().handle()

        def log_message(self, *_):
            pass

    (site / "index.html").write_text(PAGE % script)
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        work = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        try:
            with work, headless(find_chromium(), f"http://127.0.0.1:{server.server_port}/", Path(work.name)):
                result = results.get(timeout=180)
        finally:
            server.shutdown()
    assert "error" not in result, result["error"]
    return result
