"""`modelport serve` under 16 clients, beside `predict` at batch 16; and its memory after ten times the requests.

python benchmarks/served.py DATA BUNDLE

Each client sends one sentence and waits for its vector. They share the machine with the server, so their CPU time,
spread over its cores, is taken off the clock.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
from rounds import settle
from sentences import sentences_of

import modelport

CLIENTS, ROUNDS, TARGET = 16, 10, 0.8


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with sst2/dev.tsv")
    parser.add_argument("bundle", type=Path, help="a bundle that embeds text")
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


def main(arguments):
    texts, model = sentences_of(arguments.data), modelport.load(arguments.bundle)
    line = [sys.executable, "-m", "modelport", "serve", arguments.bundle, "--port", "0"]
    direct, served, clock, memory, errors = [], [], [], [], 0
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as server:
        port = int(server.stdout.readline().rpartition(":")[2])
        for _ in range(ROUNDS):
            time.sleep(0.2)
            started = time.perf_counter()
            for start in range(0, len(texts), CLIENTS):
                model.predict(texts[start : start + CLIENTS])
            direct.append(time.perf_counter() - started)
            settle()
            started, used = time.perf_counter(), time.process_time()
            errors += asyncio.run(all_clients(port, texts))
            clock.append(time.perf_counter() - started)
            served.append(clock[-1] - (time.process_time() - used) / len(os.sched_getaffinity(0)))
            memory.append(psutil.Process(server.pid).memory_info().rss / 1e6)
        server.terminate()
    rates = [len(texts) / min(seconds) for seconds in (direct, served, clock)]
    print("Sentences a second: predict {:.0f}, served {:.0f} ({:.0f} by the clock)".format(*rates))
    print(f"{rates[1] / rates[0]:.0%} of predict; target {TARGET:.0%}. {errors} errors")
    print(f"Memory: {memory[0]:.0f} MB after {len(texts):,} requests, {memory[-1]:.0f} MB after {ROUNDS} times as many")


if __name__ == "__main__":
    main(parse_arguments())
