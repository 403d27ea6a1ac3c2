"""A short query's 99th percentile, and the slowest `/health`, beside each kind of request at the server's limits.

python benchmarks/beside_bulk.py DATA EMBEDDER CHAT [--seconds S]

Another process sends the bulk request again and again, and leaves when the time is up.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import time
from pathlib import Path

import numpy as np
from http_client import as_request, ask, forget_peak, memory_mb, serving
from sentences import sentences_of

IDLE_TIMES, LEAST_MS, HEALTH_MS = 10, 150, 100
INPUTS, CHARACTERS, BODY = 2048, 200_000, 32_000_000


def tensors(model, names, rows, length):
    data = {"shape": [rows, length], "datatype": "INT64", "data": [1] * (rows * length)}
    return f"/v2/models/{model}/infer", {"inputs": [data | {"name": name} for name in names]}


def bulk_requests(prose, names):
    def predict(model, inputs, **parameters):
        return "/predict", {"model": model, "inputs": inputs, "parameters": parameters}

    size = BODY // INPUTS - 200
    return {
        "2,048 texts in 32 MB": lambda: predict("embed", [prose[at : at + size] for at in range(INPUTS)]),
        "The longest texts": lambda: predict("embed", [prose[at : at + CHARACTERS] for at in range(150)]),
        "The longest pairs": lambda: predict("embed", [[prose[at : at + CHARACTERS // 2]] * 2 for at in range(150)]),
        "Escaped letters": lambda: predict("embed", ["é" * (CHARACTERS - 1) + "😊"] * 26),
        "32 MB of []": lambda: ("/predict", b'{"inputs": [' + b"[]," * (BODY // 3 - 9) + b"[]]}"),
        "2,048 rows of tensors": lambda: tensors("embed", names["embed"], INPUTS, 256),
        "Logits for 2,048 tokens": lambda: tensors("chat", names["chat"], 1, 2048),
        "2,048 long prompts": lambda: (
            "/v1/completions",
            {"prompt": [prose[at : at + size] for at in range(INPUTS)], "max_tokens": 16},
        ),
        "128 choices with logprobs": lambda: (
            "/v1/completions",
            {"prompt": "A", "n": 128, "max_tokens": 512, "temperature": 1, "logprobs": 20},
        ),
        "64 beams after 14 kB": lambda: predict("chat", prose[:14_000], num_beams=64, max_new_tokens=1024),
    }


def send_bulk(port, request, status):
    while True:
        status.value = asyncio.run(ask(port, request, keeps_body=False)).status


async def repeat(port, requests, seconds, pause):
    times, deadline = [], time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        reply = await ask(port, next(requests))
        assert reply.status == 200, reply.body
        times.append(1000 * reply.times[-1])
        await asyncio.sleep(pause)
    return times


async def watch(port, queries, seconds):
    return await asyncio.gather(
        repeat(port, queries, seconds, 0.02), repeat(port, itertools.repeat(as_request("/health")), seconds, 0.01)
    )


def beside(server, request, queries, seconds):
    status = multiprocessing.Value("i", 0)
    sender = multiprocessing.get_context("fork").Process(target=send_bulk, args=(server.port, request, status))
    sender.start()
    try:
        return *asyncio.run(watch(server.port, queries, seconds)), status.value
    finally:
        sender.kill()


def main(arguments):
    sentences = sentences_of(arguments.data)
    prose, short = " ".join(sentences) * 2, [each[:60] for each in sentences]
    queries = {
        "embed": itertools.cycle(as_request("/v1/embeddings", {"input": each}) for each in short),
        "chat": itertools.cycle(as_request("/v1/completions", {"prompt": each, "max_tokens": 4}) for each in short),
    }
    with serving(arguments.embedder, arguments.chat, "--name", "embed", "--name", "chat") as server:
        described = {name: asyncio.run(ask(server.port, as_request(f"/v2/models/{name}"))).json() for name in queries}
        names = {name: [each["name"] for each in found["inputs"]] for name, found in described.items()}
        idle = {name: np.median(asyncio.run(watch(server.port, each, 2))[0]) for name, each in queries.items()}
        limits = {name: max(IDLE_TIMES * each, LEAST_MS) for name, each in idle.items()}
        print(f"Idle medians: {json.dumps({name: round(each, 1) for name, each in idle.items()})} ms")
        print(f"Targets, in ms: embedding {limits['embed']:.0f}, 4 tokens {limits['chat']:.0f}, /health {HEALTH_MS}\n")
        print("| Beside | Its status | Embedding | 4 tokens | /health | Peak MB |\n|---|---|---|---|---|---|")
        for title, make in bulk_requests(prose, names).items():
            if arguments.only not in title:
                continue
            request = as_request(*make())
            forget_peak(server)
            found = [beside(server, request, each, arguments.seconds) for each in queries.values()]
            slow = " | ".join(f"{np.percentile(times, 99):.0f}" for times, _, _ in found)
            health, status = max(max(each[1]) for each in found), max(each[2] for each in found)
            print(
                f"| {title} | {status or 'left'} | {slow} | {health:.0f} | {memory_mb(server, 'VmHWM'):.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with sst2/dev.tsv")
    parser.add_argument("embedder", type=Path, help="a bundle that embeds text")
    parser.add_argument("chat", type=Path, help="a language model's bundle")
    parser.add_argument("--seconds", type=float, default=8, help="for each query beside each request")
    parser.add_argument("--only", default="", help="a part of a request's title")
    main(parser.parse_args())
