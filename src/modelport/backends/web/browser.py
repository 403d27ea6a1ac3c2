"""One model in a page of headless Chromium. The page talks to a server on loopback, and can reach nothing else."""

from __future__ import annotations

import contextlib
import os
import queue
import secrets
import shutil
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import psutil

from modelport.backends.web.messages import decode_message, encode_message
from modelport.backends.web.one_file import write_one_file
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.system.workspace import workspace

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-crash-reporter",
    "--disable-dev-shm-usage",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_TYPES = {".html": "text/html", ".mjs": "text/javascript", ".wasm": "application/wasm"}
# Without these, a page has one thread.
_ISOLATION = {"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp"}
_LOG = "log"
_START_SECONDS = 120.0
_CALL_SECONDS = 1800.0  # A page that runs out of memory dies, and its browser lives on.


class BrowserRunner:
    """`library` is the folder of onnxruntime-web's files. Raises StepError if the model does not load."""

    def __init__(self, chromium: str, library: Path, model: Path, threads: int) -> None:
        cleanup = contextlib.ExitStack()
        self._close = weakref.finalize(self, cleanup.close)
        folder = cleanup.enter_context(workspace(Path(tempfile.gettempdir())))
        write_one_file(model, folder / "model.onnx")
        files = [Path(__file__).with_name("page.html"), folder / "model.onnx", *library.iterdir()]
        self._server = cleanup.enter_context(_PageServer({file.name: file for file in files}))
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        cleanup.callback(self._server.end)
        self._log = folder / _LOG
        self._browser = cleanup.enter_context(headless(chromium, self._server.address, folder))
        self._lock = threading.Lock()
        try:
            self._receive(_START_SECONDS)
            self._exchange({"threads": threads}, {})
        except RuntimeError as error:
            self._close()
            raise StepError(f"it does not load: {error}") from None

    def __call__(self, inputs: Tensors) -> Sequence[Array]:
        return list(self._exchange({}, inputs).values())

    def _exchange(self, fields: dict[str, Any], tensors: Tensors) -> Tensors:
        with self._lock:
            self._server.calls.put(encode_message(fields, tensors))
            fields, outputs = decode_message(self._receive(_CALL_SECONDS))
        if "error" in fields:
            raise RuntimeError(fields["error"].rpartition("ERROR_MESSAGE: ")[2])
        return outputs

    def _receive(self, seconds: float) -> bytes:
        deadline = time.monotonic() + seconds
        while self._browser.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                return self._server.answers.get(timeout=0.2)
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"the browser {'ended' if self._browser.poll() is not None else 'is silent'}: {last[:300]}")


@contextlib.contextmanager
def headless(chromium: str, address: str, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """A browser with this page open. All that it writes goes into `folder`."""
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)  # Its sandbox refuses to start as root.
    command = [chromium, *_FLAGS, *as_root, f"--user-data-dir={folder / 'profile'}", address]
    # TMPDIR gets a socket, whose path has to be short.
    variables = os.environ | {"TMPDIR": ".", "XDG_CONFIG_HOME": str(folder), "XDG_CACHE_HOME": str(folder)}
    with (folder / _LOG).open("wb") as log:
        browser = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder, env=variables)
    try:
        yield browser
    finally:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(browser.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        browser.kill()
        browser.wait()


class _PageServer(ThreadingHTTPServer):
    """Every path begins with a secret, so that the machine's other users cannot fetch the model or the samples."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        super().__init__(("127.0.0.1", 0), _PageHandler)
        self.files, self.prefix = files, f"/{secrets.token_urlsafe()}/"
        self.address = f"http://127.0.0.1:{self.server_port}{self.prefix}page.html"
        self.calls: queue.Queue[bytes] = queue.Queue()
        self.answers: queue.Queue[bytes] = queue.Queue()

    def end(self) -> None:
        self.calls.put(b"")  # For the request that is waiting.
        self.shutdown()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A browser that is killed leaves in the middle of a request."""


class _PageHandler(BaseHTTPRequestHandler):
    server: _PageServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if not self.path.startswith(self.server.prefix) or not (file := self.server.files.get(Path(self.path).name)):
            self.send_error(404)
            return
        self._begin(file.stat().st_size, file.suffix)
        with file.open("rb") as content:
            shutil.copyfileobj(content, self.wfile)

    def do_POST(self) -> None:
        if self.path != f"{self.server.prefix}turn":
            self.send_error(404)
            return
        self.server.answers.put(self.rfile.read(int(self.headers["Content-Length"])))
        call = self.server.calls.get()
        self._begin(len(call))
        self.wfile.write(call)

    def _begin(self, length: int, suffix: str = "") -> None:
        self.send_response(200)
        headers = {"Content-Type": _TYPES.get(suffix, "application/octet-stream"), "Content-Length": str(length)}
        for name, value in (headers | _ISOLATION | {"Cache-Control": "no-store"}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass
