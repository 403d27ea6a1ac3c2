"""Several bundles in one server, with the real clients of OpenAI and Cohere."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import cohere
import numpy as np
import openai
import pydantic
import pytest
import requests
import torch
import transformers
from sentence_transformers import CrossEncoder

import modelport
from tests.driving import command
from tests.runtime.server.test_serve import ask, metric, serving

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Who made the film?"}]
DOCUMENTS = ["a good film", "this is the bad one", "short", "who made the example"]
PAGE = "https://app.example.com"


class Review(pydantic.BaseModel):
    stars: Literal[1, 2, 3]
    is_short: bool


@pytest.fixture(scope="module")
def server(bundle):
    with serving(*map(bundle, ("chat", "embed", "rerank")), "--allow-origin", f"{PAGE.upper()}:443/") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="-", max_retries=0) as opened:
        yield opened


@pytest.fixture(scope="module")
def chat(bundle):
    model = modelport.load(bundle("chat"))
    model.prompt_cache_mb = 0
    return model


def test_a_request_goes_to_the_model_that_it_names_or_to_the_only_one_that_fits(server, client):
    assert [each.id for each in client.models.list()] == ["chat-source", "embed-source", "rerank-source"]
    assert client.embeddings.create(model="embed-source", input="a").model == "embed-source"
    assert json.loads(ask(server, "/v1/embeddings", {"input": "a"})[1])["model"] == "embed-source"
    for model, code in (("gpt-4", "model_not_found"), ("chat-source", "not_found")):
        with pytest.raises(openai.NotFoundError, match="embed-source") as refused:
            client.embeddings.create(model=model, input="a")
        assert refused.value.code == code
    status, text = ask(server, "/predict", {"inputs": "a"})
    assert status == 400 and "Say which" in text
    assert ask(server, "/predict?model=embed-source", {"inputs": "a"})[0] == 200


def test_bundles_need_different_names(bundle):
    assert "same name" in command("serve", bundle("embed"), bundle("embed"), status=2).stderr
    assert "--api-key" in command("serve", bundle("embed"), "--allow-origin", "*", status=2).stderr
    assert "is no origin" in command("serve", bundle("embed"), "--allow-origin", "example.com", status=2).stderr


def test_only_pages_from_the_named_origins_get_in(server):
    url, asking = f"http://{server.address}/v1/embeddings", {"Access-Control-Request-Method": "POST"}
    for origin, status in ((PAGE, 200), ("https://other.example.com", 403)):
        preflight = requests.options(url, headers=asking | {"Origin": origin})
        answer = requests.post(url, json={"input": "a"}, headers={"Origin": origin})
        assert (preflight.ok, answer.status_code) == (status == 200, status)
        assert answer.headers.get("Access-Control-Allow-Origin") == (PAGE if status == 200 else None)


def test_cohere_and_text_embeddings_inference_get_the_cross_encoders_ranking(server, work):
    source, query = CrossEncoder(str(work / "rerank-source")), "who made the film"
    wanted, url = source.rank(query, DOCUMENTS), f"http://{server.address}"
    given = {"model": "rerank-source", "query": query, "documents": DOCUMENTS}
    first = cohere.Client("-", base_url=url).rerank(**given, return_documents=True)
    second = cohere.ClientV2("-", base_url=url).rerank(**given, top_n=2)
    for got in (first.results, second.results):
        assert [each.index for each in got] == [each["corpus_id"] for each in wanted[: len(got)]]
        np.testing.assert_allclose(
            [x.relevance_score for x in got], [x["score"] for x in wanted[: len(got)]], atol=1e-5
        )
    assert len(second.results) == 2 and first.results[0].document.text == DOCUMENTS[wanted[0]["corpus_id"]]
    with pytest.raises(cohere.BadRequestError, match="max_tokens_per_doc"):
        cohere.ClientV2("-", base_url=url).rerank(**given, max_tokens_per_doc=3)
    raw = requests.post(f"{url}/rerank", json={"query": query, "texts": DOCUMENTS, "raw_scores": True}).json()
    logits = source.predict([(query, each) for each in DOCUMENTS], activation_fn=torch.nn.Identity())
    np.testing.assert_allclose([each["score"] for each in raw], logits[[each["index"] for each in raw]], atol=1e-5)
    long = {"query": query, "texts": ["good " * 99]}
    assert [requests.post(f"{url}/rerank", json=long | {"truncate": cuts}).ok for cuts in (False, True)] == [
        False,
        True,
    ]


def test_users_share_the_models_calls_and_each_gets_the_text_that_it_gets_alone(server, client, chat):
    chats = [[{"role": "user", "content": "a film " * length}] for length in range(1, 90, 11)]
    before = [metric(server, f"modelport_batch_size_{each}") for each in ("sum", "count")]

    def answer(messages):
        parts = client.chat.completions.create(model="chat-source", messages=messages, max_tokens=400, stream=True)
        return "".join(each.choices[0].delta.content or "" for each in parts)

    with ThreadPoolExecutor(len(chats)) as pool:
        assert list(pool.map(answer, chats)) == [chat.chat(each, max_new_tokens=400) for each in chats]
    rows, calls = np.subtract([metric(server, f"modelport_batch_size_{each}") for each in ("sum", "count")], before)
    assert rows > 1.5 * calls


def test_the_next_turn_reads_only_what_is_new(client, chat):
    create, messages = client.chat.completions.create, [{"role": "user", "content": "This is new. " * 20}]
    first = create(model="chat-source", messages=messages, max_tokens=20)
    messages += [first.choices[0].message.model_dump(), *HELLO]
    second = create(model="chat-source", messages=messages, max_tokens=20)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert second.choices[0].message.content == chat.chat(messages, max_new_tokens=20)


def test_without_max_tokens_a_chat_runs_to_its_end(client, chat):
    got = client.chat.completions.create(model="chat-source", messages=HELLO, presence_penalty=-2)
    assert got.usage.total_tokens == 4096 and got.choices[0].message.content == chat.chat(HELLO, presence_penalty=-2)
    with pytest.raises(openai.BadRequestError) as refused:
        client.completions.create(model="chat-source", prompt="a" * 5000)
    assert refused.value.code == "context_length_exceeded"


def test_each_of_n_choices_is_its_own_draw_and_streams_the_same(client, chat):
    given = {"model": "chat-source", "prompt": ["a", "good"], "n": 3, "seed": 5, "temperature": 1, "max_tokens": 30}
    whole, streamed = client.completions.create(**given), [""] * 6
    for each in client.completions.create(**given, stream=True):
        streamed[each.choices[0].index] += each.choices[0].text
    assert [each.text for each in whole.choices] == streamed and len(set(streamed)) == 6
    assert streamed[3] == "".join(chat.predict("good", stream=True, seed=5, temperature=1, max_new_tokens=30))
    assert whole.usage.prompt_tokens == 5


def test_logprobs_are_the_sources_and_token_numbers_are_a_prompt(client, work):
    source = transformers.AutoModelForCausalLM.from_pretrained(work / "chat-source")
    tokenizer = transformers.AutoTokenizer.from_pretrained(work / "chat-source")
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    wanted = source(torch.tensor([ids])).logits[0, -1].log_softmax(-1).detach()
    options = {"model": "chat-source", "max_tokens": 8}
    (got,) = client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=5, **options).choices
    first = got.logprobs.content[0]
    np.testing.assert_allclose([each.logprob for each in first.top_logprobs], wanted.topk(5).values, atol=0.03)
    assert bytes(byte for each in got.logprobs.content for byte in each.bytes).decode() == got.message.content
    parts = client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=5, stream=True, **options)
    streamed = [each.choices[0].logprobs for each in parts]
    assert [token for each in streamed if each for token in each.content] == got.logprobs.content
    (older,) = client.completions.create(prompt=ids, logprobs=0, **options).choices
    assert older.text == got.message.content and older.logprobs.text_offset == list(range(8))
    assert older.logprobs.token_logprobs == [each.logprob for each in got.logprobs.content]


def test_an_answer_follows_its_schema(client, chat):
    options = {"model": "chat-source", "messages": HELLO, "temperature": 2, "seed": 1}
    got = client.chat.completions.parse(response_format=Review, n=8, **options)
    assert len({each.message.parsed.model_dump_json() for each in got.choices}) > 1
    assert chat.chat(HELLO, json_schema=Review, temperature=2, seed=1) == got.choices[0].message.content
    drawn = chat.predict("a", json_schema=Review, temperature=2, seed=0, num_return_sequences=4, return_full_text=False)
    assert all(Review.model_validate_json(each["generated_text"]) for each in drawn)
    free = client.chat.completions.create(response_format={"type": "json_object"}, max_tokens=3, **options)
    assert free.choices[0].message.content.startswith("{")
    for schema in ({"type": "array", "uniqueItems": True}, {"$ref": "other.json"}, {"type": "nothing"}):
        wrong = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        with pytest.raises(openai.BadRequestError, match="schema cannot be followed"):
            client.chat.completions.create(response_format=wrong, stream=True, **options)


def test_chats_that_outgrow_the_memory_take_turns_and_keep_their_texts(bundle, chat):
    """Each would take 4 MB by its end."""
    chats, options = [[{"role": "user", "content": "a" * n}] for n in range(1, 7)], {"presence_penalty": -2}
    with serving(bundle("chat"), "--memory-mb", "20") as server, ThreadPoolExecutor(len(chats)) as pool:
        got = list(pool.map(lambda each: ask(server, "/v1/chat/completions", {"messages": each} | options), chats))
        assert ask(server, "/predict", {"inputs": "a" * 3000, "parameters": {"num_beams": 64}})[0] == 413
    assert [status for status, _ in got] == [200] * len(chats)
    assert [json.loads(text)["choices"][0]["message"]["content"] for _, text in got] == [
        chat.chat(each, **options) for each in chats
    ]
