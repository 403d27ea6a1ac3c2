"""No request takes the server's memory, and no client its time."""

import base64
import contextlib
import http.client
import io
import json
import re
import signal
import socket
import string
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from modelport.runtime.server.connections import GRACE_SECONDS, STALL_SECONDS
from tests.driving import ROOT
from tests.runtime.server.test_serve import ask, in_hand, metric, serving

pytestmark = pytest.mark.slow

NAMES = ("embed", "rerank", "labels", "chat", "speech", "segment")
PROSE = "a good film . " * 15_000


@pytest.fixture(scope="module")
def server(bundle):
    with serving(*(each for name in NAMES for each in (bundle(name), "--name", name))) as running:
        yield running


def predict(model, inputs, **parameters):
    return "/predict", {"model": model, "inputs": inputs, "parameters": parameters}


def png(width, height):
    Image.new("L", (width, height)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def wav(audio, rate=16000, subtype="PCM_16"):
    soundfile.write(file := io.BytesIO(), np.float32(audio), rate, subtype, format="WAV")
    return base64.b64encode(file.getvalue()).decode()


def logits(rows, length):
    data = {"shape": [rows, length], "datatype": "INT64", "data": [1] * (rows * length)}
    return "/v2/models/chat/infer", {"inputs": [data | {"name": name} for name in ("input_ids", "attention_mask")]}


def megabytes(server, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) / 1024


LABELS = [f"label {number}" for number in range(2048)]
LARGE = {
    "a long pair": (lambda: predict("rerank", [[PROSE[:90_000]] * 2]), 200, 100),
    "64 beams": (lambda: predict("chat", PROSE[:4000], num_beams=64, max_new_tokens=4), 200, 100),
    "logits as JSON": (lambda: logits(8, 2048), 200, 300),
    "many labels": (lambda: predict("labels", PROSE[:40_000], candidate_labels=LABELS), 200, 100),
    "many braces": (lambda: predict("labels", "a", candidate_labels=LABELS, hypothesis_template="{}" * 5000), 400, 50),
    "32 MB of []": (lambda: ("/predict", b'{"inputs": [' + b"[]," * 10_600_000 + b"[]]}"), 413, 100),
    "an image of one row": (lambda: predict("segment", png(25_000_000, 1)), 200, 600),
    "prompts that stop": (
        lambda: ("/v1/completions", {"prompt": [PROSE[:2000]] * 200, "stop": list(string.ascii_letters)}),
        200,
        100,
    ),
}


@pytest.mark.parametrize("case", LARGE)
def test_a_request_takes_memory_in_proportion_to_its_size(server, case):
    make, status, most = LARGE[case]
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # The peak starts again from here.
    before = megabytes(server, "VmRSS")
    got, text = ask(server, *make())
    assert got == status, text[:300]
    assert megabytes(server, "VmHWM") - before < most


@pytest.mark.parametrize(
    "make",
    [
        lambda: ("/v1/completions", {"prompt": "a", "max_tokens": 10**400}),
        lambda: predict("chat", "a", items=1),
        lambda: predict("speech", wav(np.zeros(16000)), means=1),
        lambda: predict("speech", wav(np.zeros(16000)), items=1),
        lambda: predict("speech", wav([0.5], 48000)),
        lambda: predict("speech", wav(np.tile([1e30, -1e30], 8000), subtype="FLOAT")),
    ],
)
def test_bad_input_is_the_clients_fault(server, make):
    assert ask(server, *make())[0] in (400, 413)


def test_a_recording_may_be_as_long_as_the_limit(server):
    assert [ask(server, *predict("speech", wav(np.zeros(seconds * 8000), 8000)))[0] for seconds in (600, 601)] == [
        200,
        413,
    ]


def sent(server, path, body, buffer=None):
    """A request of which nothing has been read."""
    connection = http.client.HTTPConnection(server.address, timeout=60)
    connection.sock = socket.socket()
    if buffer:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    connection.sock.connect((connection.host, connection.port))
    connection.request("POST", path, json.dumps(body))
    return connection


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


ENDLESS = {"prompt": ["a"] * 16, "n": 16, "max_tokens": 4000, "presence_penalty": -2}
BULK = {
    "passages": (lambda: predict("embed", [PROSE[:15_000]] * 2048), lambda: predict("embed", "a film")),
    "ten minutes": (
        lambda: predict("speech", wav(np.random.default_rng(0).normal(0, 0.1, 600 * 16000))),
        lambda: predict("speech", wav(np.zeros(8000))),
    ),
    "long prompts": (
        lambda: ("/v1/completions", {"prompt": [f"{n} {PROSE[:4000]}" for n in range(500)]}),
        lambda: ("/v1/completions", {"prompt": "a", "max_tokens": 9, "stream": True}),
    ),
    "long answers": (lambda: ("/v1/completions", ENDLESS), lambda: predict("embed", "a film")),
}


@pytest.mark.parametrize("case", BULK)
def test_a_short_request_overtakes_a_long_one_which_stops_when_its_client_leaves(server, case):
    long, short = (make() for make in BULK[case])
    wait_until(lambda: not in_hand(server))
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.callback(sent(server, *long).close)
        wait_until(lambda: metric(server, "modelport_memory_reserved_bytes") > 300e6)
        assert [ask(server, *short)[0] for _ in range(3)] == [200] * 3
        assert in_hand(server)
    wait_until(lambda: not in_hand(server) and not metric(server, "modelport_memory_reserved_bytes"))
    assert re.search(rf'route="{long[0]}",status="499"', ask(server, "/metrics")[1])


def test_clients_that_stall_block_nobody_and_are_dropped(server):
    stream = ENDLESS | {"n": 1, "stream": True, "logprobs": 20}
    with contextlib.ExitStack() as stack:
        for request in [*[("/v1/completions", stream)] * 4, logits(4, 2048)]:
            stack.callback(sent(server, *request, buffer=1024).close)
        host, port = server.address.split(":")
        starts = b"", b"POST /predict HTTP/1.1\r\nHost", b"POST /predict HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"
        halves = [stack.enter_context(socket.create_connection((host, int(port)), 6 * STALL_SECONDS)) for _ in starts]
        for half, start in zip(halves, starts, strict=True):
            half.sendall(start)
        wait_until(lambda: in_hand(server) == 6)
        assert ask(server, "/v1/completions", {"prompt": "a", "max_tokens": 5})[0] == 200 and in_hand(server) >= 5
        for half in halves:
            with contextlib.suppress(ConnectionResetError):
                assert half.recv(12) in (b"", b"HTTP/1.1 408")
        wait_until(lambda: not in_hand(server), 120)


def test_sigterm_ends_the_server_though_its_work_would_not_end(bundle):
    with serving(bundle("chat")) as server, contextlib.closing(sent(server, "/v1/completions", ENDLESS | {"n": 100})):
        wait_until(lambda: in_hand(server))
        server.send_signal(signal.SIGTERM)
        assert server.wait(GRACE_SECONDS + 20) == 0


def test_a_share_of_the_load_benchmark_finds_no_fault(bundle, work):
    for name in NAMES:
        bundle(name)
    line = [sys.executable, ROOT / "benchmarks/load.py", "--work", work, "--requests", "200", "--at-limit", "0.01"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"of which (\d+) were answered", done.stdout)[1]) > 100
