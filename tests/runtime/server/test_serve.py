"""`modelport serve` on loopback, with the real clients."""

import base64
import contextlib
import http.client
import io
import json
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
import tritonclient.http as triton
from sentence_transformers import SentenceTransformer

import modelport
from tests.backends.onnx.onnx_files import write
from tests.driving import command, export, serving
from tests.runtime.tasks.tiny_models import TEXTS, bert, image, tokenizer

KEY = {"Authorization": "Bearer secret"}


def ask(server, path, body=None, headers=KEY):
    with contextlib.closing(http.client.HTTPConnection(server.address, timeout=60)) as connection:
        content = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, content, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def begin(server, body):
    """A request that lacks its last byte, once the server has it in hand."""
    before, connection = in_hand(server), http.client.HTTPConnection(server.address, timeout=60)
    connection.request("POST", "/predict", body[:-1], KEY | {"Content-Length": str(len(body))})
    while in_hand(server) == before:
        time.sleep(0.01)
    return connection


def metric(server, name):
    return float(re.search(rf"(?m)^{re.escape(name)} (.*)", ask(server, "/metrics")[1])[1])


def in_hand(server):
    return metric(server, "modelport_requests_in_hand")


@pytest.fixture(scope="module")
def server(embedder):
    with serving(embedder[1], "--api-key", "secret", "--max-body-mb", "0.5", "--max-inputs", "1000") as running:
        yield running


def test_openais_client_gets_the_embeddings(server, embedder):
    with openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="secret", max_retries=0) as client:
        assert [each.id for each in client.models.list()] == ["tiny"]
        for options in ({}, {"encoding_format": "float"}):
            got = client.embeddings.create(model="tiny", input=TEXTS, **options)
            np.testing.assert_allclose([each.embedding for each in got.data], embedder[0].encode(TEXTS), atol=1e-5)
        assert got.usage.prompt_tokens == sum(map(len, tokenizer()(TEXTS).input_ids))
        with pytest.raises(openai.BadRequestError, match="more than the 16"):
            client.embeddings.create(model="tiny", input="a", dimensions=17)
        short = client.embeddings.create(model="tiny", input=TEXTS, dimensions=8)
        wanted = embedder[0].encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
        np.testing.assert_allclose([each.embedding for each in short.data], wanted, atol=1e-5)
        assert client.models.retrieve("tiny").id == "tiny"
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").embeddings.create(model="tiny", input="a")


@pytest.mark.parametrize("is_binary", [True, False])
def test_tritons_client_gets_the_tensors(server, embedder, is_binary):
    with triton.InferenceServerClient(server.address) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("tiny", headers=KEY)
        assert not client.is_model_ready("other", headers=KEY)
        arrays, inputs = tokenizer()(TEXTS, padding=True, return_tensors="np"), []
        for spec in client.get_model_metadata("tiny", headers=KEY)["inputs"]:
            inputs.append(triton.InferInput(spec["name"], arrays[spec["name"]].shape, spec["datatype"]))
            inputs[-1].set_data_from_numpy(arrays[spec["name"]], is_binary)
        wanted = [triton.InferRequestedOutput("sentence_embedding", is_binary)]
        result = client.infer("tiny", inputs, outputs=wanted, headers=dict(KEY), request_id="7")
        np.testing.assert_allclose(result.as_numpy("sentence_embedding"), embedder[0].encode(TEXTS), atol=1e-5)
        assert result.get_response()["id"] == "7" and result.as_numpy("last_hidden_state") is None
        assert client.infer("tiny", inputs, headers=dict(KEY)).as_numpy("last_hidden_state").ndim == 3
        with pytest.raises(triton.InferenceServerException, match=inputs[0].name()):
            client.infer("tiny", inputs[1:], headers=dict(KEY))


def test_tritons_client_sends_and_gets_text(tmp_path):
    graph = """g (string[n] word) => (string[n] other) { other = ai.onnx.ml.LabelEncoder<
        keys_strings = ["ja", "nö"], values_strings = ["oui", "ça non"], default_string = "">(word) }"""
    modelport.export(write(tmp_path / "words.onnx", graph), [{"word": np.array(["ja"])}], tmp_path / "out", budget=1)
    with serving(tmp_path / "out", "--name", "m") as server, triton.InferenceServerClient(server.address) as client:
        words = triton.InferInput("word", [3], client.get_model_metadata("m")["inputs"][0]["datatype"])
        for is_binary in (True, False):
            words.set_data_from_numpy(np.array(["nö", "", "ja"], object), is_binary)
            got = client.infer("m", [words], outputs=[triton.InferRequestedOutput("other", is_binary)])
            assert [each.decode() if is_binary else each for each in got.as_numpy("other")] == ["ça non", "", "oui"]


def tensors(**first):
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = [{"name": name, "shape": [1, 2], "datatype": "INT64", "data": [1, 1]} for name in names]
    return {"inputs": [inputs[0] | first, *inputs[1:]]}


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/predict", b"{", 400, "Invalid JSON"),
        ("/predict", b"[" * 9999, 400, "Invalid JSON"),
        ("/predict", {"text": "a"}, 400, "inputs"),
        ("/predict", {"inputs": [1]}, 400, "takes text"),
        ("/predict", {"inputs": "a", "parameters": {"top": 1}}, 400, "no option"),
        ("/predict", {"inputs": ["a"] * 1001}, 413, "1,001 inputs"),
        ("/predict", {"inputs": "a" * 200_001}, 413, "characters"),
        ("/v1/embeddings", {"input": [[1, 2]]}, 400, "list of texts"),
        ("/v2/models/tiny/infer", tensors(data=[1]), 400, "not its shape"),
        ("/v2/models/tiny/infer", tensors(data=[1, 0.5]), 400, "INT64 numbers"),
        ("/v2/models/tiny/infer", tensors(data=[1, 9999]), 400, "9999"),
        ("/v2/models/tiny/infer", tensors(datatype="FP32"), 400, "int64"),
        ("/v2/models/tiny/infer", tensors(parameters={"binary_data_size": 16}), 400, "does not fit"),
        ("/v2/models/other/infer", tensors(), 404, "no such model"),
        ("/elsewhere", {}, 404, "/predict"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_is_told_its_cause(server, path, body, status, cause):
    got, text = ask(server, path, body)
    assert (got, cause in text) == (status, True), text


def test_a_large_body_is_refused_before_it_is_sent_and_only_health_needs_no_key(server):
    assert ask(server, "/predict", b"", KEY | {"Content-Length": "500001"})[0] == 413
    statuses = [ask(server, path, headers={})[0] for path in ("/health", "/metrics", "/v1/models")]
    assert statuses == [200, 401, 401]


def test_waiting_requests_share_a_call_and_each_gets_its_own_answer(server, embedder):
    calls, texts = metric(server, "modelport_batch_size_count"), [f"{text} {n}" for text in TEXTS for n in "123"]
    long = {"inputs": ["a good film " * 10] * 1000}
    with ThreadPoolExecutor(32) as pool:
        busy = [pool.submit(ask, server, "/predict", long) for _ in range(4)]
        replies = list(pool.map(lambda text: ask(server, "/predict", {"inputs": text})[1], texts * 5))
    assert [each.result()[0] for each in busy] == [200] * 4
    np.testing.assert_allclose(
        [json.loads(each)["outputs"] for each in replies], embedder[0].encode(texts * 5), atol=1e-5
    )
    assert metric(server, "modelport_batch_size_count") - calls < len(busy) + len(replies)


def test_a_full_queue_refuses_and_sigterm_finishes_what_is_in_hand(embedder):
    body = json.dumps({"inputs": "a good film"}).encode()
    with serving(embedder[1], "--max-queue", "1") as server, contextlib.closing(begin(server, body)) as waiting:
        assert ask(server, "/predict", body)[0] == 429
        assert ask(server, "/metrics", headers={"Origin": "http://page.invalid"})[0] == 403
        assert "Choose another" in command("serve", embedder[1], "--port", server.address[10:], status=2).stderr
        server.send_signal(signal.SIGTERM)
        with contextlib.suppress(ConnectionError):
            while ask(server, "/health"):
                time.sleep(0.02)
        waiting.send(body[-1:])
        got = json.load(waiting.getresponse())["outputs"]
        np.testing.assert_allclose(got, embedder[0].encode("a good film"), atol=1e-5)


def test_an_image_comes_in_the_request_and_never_from_a_path(tmp_path):
    source = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    task = {"name": "classify", "labels": ["red", "green", "blue"], "picture": {"size": (8, 8)}}
    image(0).point([0] * 512 + [255] * 256).save(path := tmp_path / "blue.png")
    export(source, path, tmp_path / "out", task=task)
    image(0).convert("1").resize((6000, 5000)).save(huge := io.BytesIO(), "PNG")
    with serving(tmp_path / "out") as server:
        for body in (path.read_bytes(), {"inputs": base64.b64encode(path.read_bytes()).decode()}):
            assert json.loads(ask(server, "/predict", body)[1])["outputs"][0]["label"] == "blue"
        for named in (str(path), f"http://{server.address}/health", base64.b64encode(bytes(path)).decode()):
            status, text = ask(server, "/predict", {"inputs": named})
            assert status == 400 and str(tmp_path.parent) not in text
        assert ask(server, "/predict", huge.getvalue())[0] == 413
        assert ask(server, "/v1/embeddings", {"input": "a"})[0] == 404


def test_openais_embeddings_have_length_one_and_are_never_cut(tmp_path):
    folder = bert(tmp_path / "model", transformers.BertModel)
    modelport.export(folder, None, tmp_path / "out", budget=1)
    wanted = SentenceTransformer(str(folder)).encode(TEXTS, normalize_embeddings=True)
    with (
        serving(tmp_path / "out") as server,
        openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="-", max_retries=0) as client,
    ):
        got = client.embeddings.create(model="tiny", input=TEXTS, user="me")
        np.testing.assert_allclose([each.embedding for each in got.data], wanted, atol=1e-5)
        with pytest.raises(openai.BadRequestError, match=r"Input 2 is too long.*48 tokens"):
            client.embeddings.create(model="tiny", input=["a", "good " * 50])
        with pytest.raises(openai.BadRequestError, match='"input_type"'):
            client.embeddings.create(model="tiny", input="a", extra_body={"input_type": "query"})
