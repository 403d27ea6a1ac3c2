import base64
import contextlib
import hashlib
import http.server
import json
import random
import threading
from pathlib import Path

import pytest
from onnx import helper

import modelport
from modelport.latency import download, kernel
from modelport.latency.download import open_profile
from modelport.latency.kernel import Kernel
from modelport.latency.predict import Estimator
from modelport.latency.profile import read_profile
from tests.tiny_onnx import convolutional, graph_model

PROFILE = Path(__file__).with_name("profile-format-1.json")
WHOLE = PROFILE.read_bytes()
CHECKSUM = hashlib.sha256(WHOLE).hexdigest()
KERNELS = kernel.with_footprint(
    [
        Kernel("a", "Conv", *kernel.convolution("Conv", (1, 32, 28, 28), (64, 32, 3, 3), (1, 64, 28, 28), 1)),
        Kernel("b", "MatMul", *kernel.product(1, 64, 256, 512, fixed=True)),
        Kernel("c", "Softmax", "Softmax", kernel.sweep(32768, 131072, 131072, run=512)),
    ]
)


def test_a_profile_of_format_1_still_predicts_the_same():
    estimator = Estimator(read_profile(PROFILE))
    found = [estimator.predict(KERNELS, method).latency_ms for method in ("regressor", "table")]
    assert found == pytest.approx([0.55958, 0.69811], rel=1e-3)


def test_the_total_is_the_sum_and_grows_with_the_input():
    predictor = modelport.LatencyPredictor(PROFILE)
    small, large = (predictor.predict(convolutional(), shapes={"x": (1, 16, size, size)}) for size in (16, 128))
    assert small.latency_ms == pytest.approx(sum(each.latency_ms for each in small.kernels))
    assert 0 < small.low_ms < small.latency_ms < small.high_ms < large.low_ms
    assert not small.unknown


def test_an_unknown_operator_is_named_counted_and_widens_the_interval():
    predictor = modelport.LatencyPredictor(PROFILE)
    known, unknown = (
        predictor.predict(graph_model([helper.make_node(op, ["x"], ["y"])], {"x": [64, 64, 64]}, {}))
        for op in ("Tanh", "Det")
    )
    assert unknown.unknown == ("Det",)
    assert "Det" in unknown.warnings[0]
    assert unknown.kernels[0].latency_ms > 0
    assert unknown.high_ms / unknown.latency_ms > 3 * known.high_ms / known.latency_ms


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "--shape x=1,16,N,N"),
        ({"shapes": {"x": (1, 3, 8, 8)}}, "does not fit"),
        ({"shapes": {"z": (1,)}}, 'no input "z"'),
        ({"precision": "fp16"}, "fp32, int8"),
        ({"method": "guess"}, "regressor, table"),
    ],
)
def test_bad_requests_name_the_fix(options, words):
    with pytest.raises(modelport.InputError, match=words):
        modelport.LatencyPredictor(PROFILE).predict(convolutional(), **options)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (WHOLE[:5000], "is damaged"),
        (WHOLE.replace(b'"format_version":1', b'"format_version":2'), "Upgrade modelport"),
        (WHOLE.replace(b'"log:work"', b'"log:other"'), "regressor of .* is malformed"),
        (b'{"conv2d": 1}', "is not a device profile"),
        (b"\x80\x04K\x01.", "is not a device profile"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_bad_profile_is_refused_by_name(content, words, tmp_path):
    (tmp_path / "device.json").write_bytes(content)
    with pytest.raises(modelport.InputError, match=f"device.json .*{words}|device.json.*{words}"):
        open_profile(tmp_path / "device.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_that_an_editor_saved_again_is_the_same(encoding, tmp_path):
    (tmp_path / "device.json").write_text(json.dumps(json.loads(WHOLE), indent=1), encoding, newline="\r\n")
    assert read_profile(tmp_path / "device.json") == read_profile(PROFILE)


def test_seeded_damage_gives_a_sound_prediction_or_our_own_error(tmp_path):
    draw, data = random.Random(0), json.loads(WHOLE)
    data["tables"] = {each.kind: data["tables"][each.kind] for each in KERNELS}
    for _ in range(300):
        holder = damaged = json.loads(json.dumps(data))
        while True:
            key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not isinstance(holder[key], dict | list) or not holder[key] or draw.random() < 0.2:
                break
            holder = holder[key] if draw.random() < 0.5 or holder is not damaged else damaged["tables"]
        holder[key] = draw.choice([None, -1, 0, 1e300, 10**30, "x", [], {}, [[]], float("nan"), True, 7])
        (tmp_path / "device.json").write_text(json.dumps(damaged))
        with contextlib.suppress(modelport.InputError):
            assert 0 < Estimator(read_profile(tmp_path / "device.json")).predict(KERNELS).latency_ms < float("inf")


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Gives its `answers` in turn: a status, "cut" for half of the profile, or a body. The last one repeats."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            answer = served.answers[min(served.count, len(served.answers) - 1)]
            served.count += 1
            served.logins.append(self.headers["Authorization"])
            body = WHOLE if answer == "cut" else answer if isinstance(answer, bytes) else b""
            self.send_response(answer if isinstance(answer, int) else 200)
            self.send_header("Location", "/moved.json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if answer == "cut" else body)

        def log_message(self, *_):
            pass

    monkeypatch.setattr(download._PAUSES, "multiplier", 0.01)
    monkeypatch.setenv("MODELPORT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.count, served.url = 0, f"http://127.0.0.1:{served.server_port}/device.json"
        served.logins = []
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def test_a_download_is_retried_checked_and_then_cached(server, tmp_path):
    server.answers = [503, "cut", WHOLE]
    assert (
        open_profile(server.url, CHECKSUM) == open_profile(f"{server.url}#sha256={CHECKSUM}") == read_profile(PROFILE)
    )
    assert server.count == 3
    (cached,) = tmp_path.rglob("profile.json")
    cached.write_bytes(WHOLE[:100])
    assert open_profile(server.url, CHECKSUM).networks
    assert (server.count, cached.read_bytes()) == (4, WHOLE)


@pytest.mark.parametrize(
    ("answer", "requests", "words"),
    [(500, 4, "in 4 attempts"), ("cut", 4, "cut short"), (404, 1, "404"), (WHOLE + b" ", 1, "checksum")],
    ids=["error", "cut", "missing", "other"],
)
def test_a_failed_download_ends_and_caches_nothing(answer, requests, words, server, tmp_path):
    server.answers = [answer]
    with pytest.raises(modelport.InputError, match=words):
        open_profile(server.url, CHECKSUM)
    assert (server.count, list(tmp_path.rglob("*.json"))) == (requests, [])


def test_without_a_checksum_the_cache_serves_only_while_the_server_is_down(server):
    server.answers = [WHOLE, WHOLE.replace(b'"threads":2', b'"threads":3'), 503]
    assert [open_profile(server.url).threads for _ in range(2)] == [2, 3]
    with pytest.warns(UserWarning, match="earlier download"):
        assert open_profile(server.url).threads == 3


def test_a_login_in_the_url_is_sent_once_and_never_shown(server):
    url, server.answers = server.url.replace("//", "//ann:p%2Fw@rd@"), [302, WHOLE, 401]
    assert open_profile(url) == read_profile(PROFILE)
    assert server.logins == [f"Basic {base64.b64encode(b'ann:p/w@rd').decode()}", None]
    with pytest.raises(modelport.InputError, match=f"Cannot download {server.url}: the server answers 401"):
        open_profile(url)
