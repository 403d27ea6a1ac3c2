"""Seeded requests for every route at once, at and under every limit, with clients that stall and leave.

python benchmarks/load.py [--requests N] [--seed S] [--memory-mb MB] [--work DIR]

It fails on a 500, on an answer that is not that of `predict` alone, on a refusal without a reason, on memory past
the budget, and if anything is still held at the end. The models are tiny, so that the server's own work is what counts.
"""

import argparse
import asyncio
import collections
import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
from http_client import as_request, ask, forget_peak, memory_mb, metric, serving
from load_cases.bundles import NAMES, serve_arguments
from load_cases.requests import Drawer

import modelport

CLIENTS, RUDE_SHARE, MOST_SECONDS = 12, 0.12, 600
MANNERS = ("leaves while sending", "leaves while waiting", "stalls in its headers", "stalls in its body", "never reads")


class Run:
    def __init__(self, port, seed):
        self.port, self.outcomes, self.faults = port, collections.Counter(), []
        self._random, self._stalled = np.random.default_rng(seed), []

    async def client(self, cases, answered):
        for case in cases:
            if self._random.random() < RUDE_SHARE:
                await self._misbehave(case, MANNERS[self._random.integers(len(MANNERS))])
                continue
            try:
                reply = await asyncio.wait_for(ask(self.port, case.request), MOST_SECONDS)
            except (OSError, EOFError, ValueError) as error:
                self.faults.append(f"{error!r}: {case.title}")
                continue
            self.outcomes[reply.status] += 1
            is_for_memory = reply.status in (413, 429) and b"memory" in reply.body
            if reply.status == 200:
                answered.append((case, reply))
            elif not is_for_memory and not (case.may_be_bad and reply.status in (400, 404, 413)):
                self.faults.append(f"{reply.status} {reply.body[:200]}: {case.title}")

    async def _misbehave(self, case, manner):
        self.outcomes[manner] += 1
        request, head = case.request, case.request.index(b"\r\n\r\n")
        sent = {"stalls in its headers": head // 2, "stalls in its body": -1, "leaves while sending": -1}.get(manner)
        _, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.transport.pause_reading()
        with contextlib.suppress(OSError):
            writer.write(request[:sent])
            await writer.drain()
        if manner.startswith("leaves"):
            await asyncio.sleep(self._random.uniform(0, 0.05))
            writer.transport.abort()
        else:
            self._stalled.append(writer)

    async def wait_until_idle(self):
        """The clients that stall are still connected, so the server has to drop them itself."""
        for _ in range(MOST_SECONDS * 5):
            held = [await metric(self.port, f"modelport_{name}") for name in ("requests_in_hand", "memory_reserved")]
            if not any(held):
                break
            await asyncio.sleep(0.2)
        else:
            self.faults.append(f"Requests and bytes still held: {held}")
        if (await ask(self.port, as_request("/metrics"))).body.count(b'status="500"'):
            self.faults.append("The server counted a 500")
        for writer in self._stalled:
            writer.transport.abort()


async def load(run, drawer, count):
    """In rounds, since checking the answers would keep the clients from reading."""
    for start in range(0, count, 200):
        cases, answered = iter([drawer.case() for _ in range(min(200, count - start))]), []
        await asyncio.gather(*(run.client(cases, answered) for _ in range(CLIENTS)))
        run.faults += [f"Wrong answer: {case.title}" for case, reply in answered if not case.is_right(reply)]
    await run.wait_until_idle()


def main(arguments):
    flags = [*serve_arguments(arguments.work), "--memory-mb", arguments.memory_mb]
    models = {name: modelport.load(arguments.work / name) for name in NAMES}
    models["chat"].prompt_cache_mb = 0
    with serving(*flags) as server, tempfile.TemporaryDirectory() as folder:
        drawer = Drawer(models | {"folder": Path(folder)}, arguments.seed, arguments.at_limit)
        run, idle = Run(server.port, arguments.seed), memory_mb(server)
        forget_peak(server)
        asyncio.run(load(run, drawer, arguments.requests))
        grown, left = memory_mb(server, "VmHWM") - idle, memory_mb(server) - idle
    if grown > arguments.memory_mb:
        run.faults.append("The memory grew past the budget")
    print(*run.faults[:40], sep="\n")
    print(dict(sorted(run.outcomes.items(), key=str)))
    print(f"Memory grew by {grown:.0f} MB at most, under a budget of {arguments.memory_mb}, and {left:.0f} stayed")
    print(f"{len(run.faults)} faults in {arguments.requests} requests, of which {run.outcomes[200]} were answered")
    return bool(run.faults)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-limit", type=float, default=0.03, help="the share of sizes that are their limit")
    parser.add_argument("--memory-mb", type=int, default=1500)
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks/load"))
    sys.exit(main(parser.parse_args()))
