"""Requests drawn at and under every limit, each with a test of its answer against `predict` alone in Python."""

import base64
import io
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import soundfile
from http_client import Reply, as_request
from PIL import Image

from load_cases.bundles import CONTEXT, TEXT_LIMIT, WORDS

INPUTS, CHARACTERS, BODY, PIXELS, SECONDS = 2048, 200_000, 32_000_000, 25_000_000, 600
_SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, "x"]}}, "required": ["n"], "additionalProperties": False}
_ODD = [None, True, -1, 0, 1.5, 10**400, 1e308, "", "é", [], [[]], [1], ["a"], {}, {"a": 1}, "{}" * 5000]
_OPTIONS = """top_k top_p min_p temperature seed candidate_labels hypothesis_template multi_label truncate_dim prompt
prompt_name normalize_embeddings max_new_tokens max_length min_new_tokens num_beams num_return_sequences stop_strings
eos_token_id pad_token_id repetition_penalty json_schema return_full_text chat_template_kwargs generate_kwargs items
means context raw_scores length_penalty no_repeat_ngram_size forced_bos_token_id"""
_FIELDS = """model input prompt messages max_tokens n stop stream stream_options logprobs top_logprobs response_format
temperature seed dimensions query documents texts top_n truncate presence_penalty encoding_format inputs outputs"""


@dataclass(frozen=True)
class Case:
    """`is_right` is called for a 200. Unless it `may_be_bad`, a 400 is wrong too."""

    title: str
    request: bytes
    is_right: Callable[[Reply], bool]
    may_be_bad: bool = False


class Drawer:
    """One size in `1 / at_limit` is its limit. The others are log-uniform below `under` times that, or are small."""

    def __init__(self, models, seed, at_limit=0.03, under=0.02):
        self._models, self._random = models, np.random.default_rng(seed)
        self._at_limit, self._under = at_limit, under
        self._prose = " ".join(self._random.choice(WORDS, 120_000))
        self._kinds = [getattr(self, name) for name in dir(self) if name.startswith("draw_")]

    def case(self):
        return self._choice(self._kinds)()

    def _choice(self, items):
        return items[self._random.integers(len(items))]

    def _size(self, limit):
        kind = self._random.random()
        top = limit if kind < 4 * self._at_limit else max(min(limit, 12), limit * self._under)
        return limit if kind < self._at_limit else int(np.exp(self._random.uniform(0, np.log(top + 1))))

    def _text(self, size):
        start = self._prose.index(" ", self._random.integers(100_000)) + 1
        return self._prose[start : start + size]

    def _texts(self, count, characters=CHARACTERS, room=BODY - 500_000):
        size = self._size(max(1, min(characters, room // count - 8)))
        return [self._text(size if self._random.random() < 0.5 else 1 + size // 3) for _ in range(count)]

    def _some(self, count):
        return sorted({0, count - 1, int(self._random.integers(count))})

    def _alone(self, name, inputs, **options):
        with warnings.catch_warnings(action="ignore"):
            return self._models[name].predict(inputs, **options)

    def _predict(self, name, inputs, options, is_same):
        def is_right(reply):
            outputs = reply.json()["outputs"]
            return len(outputs) == len(inputs) and all(is_same(outputs[at], at) for at in some)

        some = self._some(len(inputs))
        request = as_request("/predict", {"model": name, "inputs": inputs, "parameters": options})
        title = f"{name} /predict, {len(inputs)} inputs, {len(request)} bytes, {str(options)[:200]}"
        return Case(title, request, is_right)

    def draw_embeddings(self):
        texts = self._texts(self._size(INPUTS))
        return self._predict("embed", texts, {}, lambda got, at: _near(got, self._alone("embed", texts[at])))

    def draw_openai_embeddings(self):
        texts, width = self._texts(self._size(INPUTS), TEXT_LIMIT), self._size(32)

        def is_right(reply):
            got = [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in reply.json()["data"]]
            return _near(got, self._alone("embed", texts, normalize_embeddings=True, truncate_dim=width))

        body = {"model": "embed", "input": texts, "dimensions": width, "encoding_format": "base64"}
        return Case(f"{len(texts)} embeddings", as_request("/v1/embeddings", body), is_right)

    def draw_rerank(self):
        query, texts = self._text(self._size(CHARACTERS // 2)), self._texts(self._size(INPUTS), CHARACTERS // 2)
        some, is_tei = self._some(len(texts)), self._random.random() < 0.5

        def is_right(reply):
            results = reply.json() if is_tei else reply.json()["results"]
            scores = {each["index"]: each["score" if is_tei else "relevance_score"] for each in results}
            is_sorted = list(scores.values()) == sorted(scores.values(), reverse=True)
            return is_sorted and all(_near(scores[at], self._alone("rerank", (query, texts[at]))) for at in some)

        body = {"query": query} | ({"texts": texts, "truncate": True} if is_tei else {"documents": texts})
        request = as_request("/rerank" if is_tei else "/v2/rerank", body)
        return Case(f"rerank {len(texts)} for {len(query)} characters", request, is_right)

    def draw_zero_shot(self):
        labels = [f"{self._text(9)} {number}" for number in range(self._size(INPUTS))]
        texts, options = self._texts(self._size(INPUTS // len(labels))), {"candidate_labels": labels}

        def is_same(got, at):
            wanted = self._alone("labels", texts[at], **options)
            scores = dict(zip(got["labels"], got["scores"], strict=True))
            return _near([scores[label] for label in wanted["labels"]], wanted["scores"])

        return self._predict("labels", texts, options, is_same)

    def draw_tensors(self):
        shape, is_binary = (self._size(INPUTS), self._size(TEXT_LIMIT)), self._random.random() < 0.5
        ids = self._random.integers(5, 5 + len(WORDS), shape)
        arrays = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        inputs = [
            {
                "name": name,
                "shape": shape,
                "datatype": "INT64",
                "data": (array if is_binary else array.ravel()).tolist(),
            }
            for name, array in arrays.items()
        ]

        def is_right(reply):
            wanted = next(iter(self._models["embed"](**arrays).values()))
            if not is_binary:
                return _near(reply.json()["outputs"][0]["data"], wanted.ravel())
            start = int(reply.headers["inference-header-content-length"])
            return _near(np.frombuffer(reply.body, "<f4", wanted.size, start), wanted.ravel())

        body = {"inputs": inputs, "parameters": {"binary_data_output": is_binary}}
        return Case(f"tensors {shape}", as_request("/v2/models/embed/infer", body), is_right)

    def _sampling(self):
        sampling = {"temperature": 1.0, "seed": int(self._random.integers(1000))}
        return self._choice([{}, sampling, sampling | {"top_p": 0.8, "presence_penalty": 1.0}])

    def draw_generate(self):
        rows = self._size(64)
        count, options = self._size(INPUTS // rows), self._sampling()
        options |= {"num_return_sequences" if options else "num_beams": rows}
        options["max_new_tokens"] = self._size(max(1, min(1024, 16384 // (rows * count))))
        texts = self._texts(count, CONTEXT - 1, 200_000)
        return self._predict("chat", texts, options, lambda got, at: got == self._alone("chat", texts[at], **options))

    def draw_chat(self):
        """Many begin alike, so that the prompt cache has a part of them."""
        start, options = self._prose[: self._size(CONTEXT - 200)], self._sampling()
        messages = [{"role": "user", "content": start + self._text(self._size(100))}]
        limit, copies = self._choice([None, self._size(32768)]), self._size(4)
        stop, schema = self._choice([None, ["a", "Z"]]), self._choice([None, None, _SCHEMA])
        is_streamed = self._random.random() < 0.5

        def is_right(reply):
            wanted = self._models["chat"].chat(
                messages, max_new_tokens=limit, stop_strings=stop, json_schema=schema, **options
            )
            choices = [each["choices"][0] for each in reply.events()] if is_streamed else reply.json()["choices"]
            said = [each.get("message") or each["delta"] for each in choices if each["index"] == 0]
            has_all = sum(each["finish_reason"] is not None for each in choices) == copies
            return has_all and "".join(each.get("content", "") for each in said) == wanted

        body = {"messages": messages, "max_tokens": limit, "n": copies, "stop": stop, "stream": is_streamed} | options
        body |= self._choice([{}, {"logprobs": True, "top_logprobs": self._size(20)}])
        body["response_format"] = schema and {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
        title = f"chat of {len(start)} characters, {str(body | {'messages': None})[:300]}"
        return Case(title, as_request("/v1/chat/completions", body), is_right)

    def draw_completions(self):
        count, options = self._size(INPUTS), self._sampling()
        prompts, limit = self._texts(count, CONTEXT - 1, 200_000), self._size(max(1, 16384 // count))
        some = self._some(count)

        def is_right(reply):
            choices = reply.json()["choices"]
            wanted = [self._alone("chat", prompts[at], max_new_tokens=limit, stream=True, **options) for at in some]
            return len(choices) == count and [choices[at]["text"] for at in some] == list(map("".join, wanted))

        request = as_request("/v1/completions", {"prompt": prompts, "max_tokens": limit} | options)
        return Case(f"{count} completions of {limit} tokens", request, is_right)

    def draw_images(self):
        pixels = self._size(PIXELS)
        height = self._choice([1, pixels, max(1, int(pixels**0.5))])
        image = Image.new("L", (pixels // height, height), int(self._random.integers(256)))
        image.save(file := io.BytesIO(), "PNG", compress_level=1)
        count = self._size(max(1, min(INPUTS, PIXELS // pixels // 8)))

        def is_same(got, at):
            masks = {each["label"]: Image.open(io.BytesIO(base64.b64decode(each["mask"]))).tobytes() for each in got}
            return masks == {each["label"]: each["mask"].tobytes() for each in self._alone("segment", image)}

        return self._predict("segment", [base64.b64encode(file.getvalue()).decode()] * count, {}, is_same)

    def draw_audio(self):
        rate, scale = self._choice([8000, 16000, 48000]), self._choice([0.1, 0.1, 0.1, 0, 1e30])
        subtype = "FLOAT" if scale > 1 else "PCM_U8"
        count = self._size(min(SECONDS * rate, BODY // 5 if scale > 1 else BODY - 1000))
        audio = self._random.standard_normal(count, np.float32) * np.float32(scale)
        soundfile.write(file := io.BytesIO(), audio, rate, subtype, format="WAV")
        head = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
        headers = {"Content-Type": "multipart/form-data; boundary=x"}
        request = as_request("/v1/audio/transcriptions", head + file.getvalue() + b"\r\n--x--\r\n", headers)

        def is_right(reply):
            (path := self._models["folder"] / "clip.wav").write_bytes(file.getvalue())
            return reply.json()["text"] == self._alone("speech", path)["text"].strip()

        return Case(f"{count} samples at {rate}, times {scale}", request, is_right, scale != 0.1 or count < rate)

    def draw_odd_option(self):
        name = self._choice(["embed", "rerank", "labels", "chat", "chat"])
        options = {self._choice(_OPTIONS.split()): self._choice(_ODD) for _ in range(self._size(3))}
        options = ({"max_new_tokens": 3} if name == "chat" else {}) | options
        inputs = self._choice([[["a", "film"]] if name == "rerank" else "a film"] * 4 + _ODD[7:])
        body = {"model": name, "inputs": inputs, "parameters": options}
        return Case(str(body)[:300], as_request("/predict", body), lambda reply: "outputs" in reply.json(), True)

    def draw_odd_field(self):
        path, body = self._choice(
            [
                ("/v1/embeddings", {"input": "a"}),
                ("/v1/completions", {"prompt": "a", "max_tokens": 3}),
                ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3}),
                ("/v1/rerank", {"query": "a", "documents": ["a"]}),
                ("/rerank", {"query": "a", "texts": ["a"]}),
                ("/v2/models/chat/infer", {"inputs": []}),
            ]
        )
        body = json.dumps(body | {self._choice(_FIELDS.split()): self._choice(_ODD)}).encode()
        body = self._choice([body] * 8 + [body[:-2], b"[" + b"[]," * self._size(BODY // 3 - 1)])
        return Case(f"{path} {body[:200]}", as_request(path, body), lambda reply: bool(reply.body), True)


def _near(got, wanted):
    return np.shape(got) == np.shape(wanted) and np.allclose(got, wanted, rtol=1e-4, atol=1e-4)
