"""`modelport serve` under 16 clients, beside `predict` at batch 16; and its memory after ten times the requests.

python benchmarks/served.py DATA BUNDLE [--beside SRC]

Each client sends one sentence and waits for its vector. They share the machine with the server, so their CPU time,
spread over its cores, is taken off the clock.
"""

import argparse
import asyncio
import contextlib
import json
import os
import time
from pathlib import Path

from http_client import memory_mb, serving
from rounds import settle
from sentences import sentences_of

import modelport

CLIENTS, ROUNDS, TARGET = 16, 10, 0.8


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with sst2/dev.tsv")
    parser.add_argument("bundle", type=Path, help="a bundle that embeds text")
    parser.add_argument("--beside", type=Path, help="the src folder of another release, whose server takes turns")
    return parser.parse_args()


async def client(port, texts):
    """How many of its requests failed."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    errors = 0
    for text in texts:
        body = json.dumps({"input": text, "encoding_format": "base64"}).encode()
        writer.write(b"POST /v1/embeddings HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        errors += head.split()[1] != b"200"
    writer.close()
    return errors


async def all_clients(port, texts):
    waiting = iter(texts)
    return sum(await asyncio.gather(*(client(port, waiting) for _ in range(CLIENTS))))


def one_round(server, texts):
    """Its seconds without the clients' share, its seconds by the clock, its errors, and the memory after it."""
    settle()
    started, used = time.perf_counter(), time.process_time()
    errors = asyncio.run(all_clients(server.port, texts))
    clock = time.perf_counter() - started
    return clock - (time.process_time() - used) / len(os.sched_getaffinity(0)), clock, errors, memory_mb(server)


def main(arguments):
    texts, model = sentences_of(arguments.data), modelport.load(arguments.bundle)
    variables = {"Served": os.environ}
    if arguments.beside:
        variables["Beside"] = os.environ | {"PYTHONPATH": str(arguments.beside)}
    direct, rounds = [], {name: [] for name in variables}
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(serving(arguments.bundle, env=env)) for name, env in variables.items()}
        for _ in range(ROUNDS):
            time.sleep(0.2)
            started = time.perf_counter()
            for start in range(0, len(texts), CLIENTS):
                model.predict(texts[start : start + CLIENTS])
            direct.append(time.perf_counter() - started)
            for name, server in servers.items():
                rounds[name].append(one_round(server, texts))
    print(f"Sentences a second: predict {len(texts) / min(direct):.0f}. The target is {TARGET:.0%} of that")
    for name, found in rounds.items():
        served, clock, errors, memory = zip(*found, strict=True)
        print(
            f"{name}: {len(texts) / min(served):.0f} ({len(texts) / min(clock):.0f} by the clock), "
            f"{min(direct) / min(served):.0%} of predict, with {sum(errors)} errors. "
            f"{memory[0]:.0f} MB after {len(texts):,} requests, and {memory[-1]:.0f} after {ROUNDS} times as many"
        )


if __name__ == "__main__":
    main(parse_arguments())
