"""A server on loopback, and a bare HTTP client for it, which takes little of the machine from the server."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@contextlib.contextmanager
def serving(*arguments, **settings):
    """`modelport serve`, as a process with a `port`."""
    line = [sys.executable, "-m", "modelport", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **settings) as server:
        try:
            server.port = int(server.stdout.readline().rpartition(":")[2])
            yield server
        finally:
            server.terminate()


def memory_mb(server, field="VmRSS"):
    """VmHWM is the peak since `forget_peak`."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) * 1024 / 1e6


def forget_peak(server):
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")


def as_request(path, body=None, headers=()):
    content = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"{'GET' if body is None else 'POST'} {path} HTTP/1.1", "Host: here", f"Content-Length: {len(content)}"]
    headers = {"Content-Type": "application/json"} | dict(headers)
    return "\r\n".join([*lines, *(f"{name}: {value}" for name, value in headers.items()), "", ""]).encode() + content


@dataclass
class Reply:
    """`times` are the seconds after which each of the `parts` came."""

    status: int
    headers: dict
    parts: list
    times: list

    @property
    def body(self):
        return b"".join(self.parts)

    def json(self):
        return json.loads(self.body)

    def events(self):
        return [json.loads(line[6:]) for line in self.body.split(b"\n") if line.startswith(b"data: {")]


async def ask(port, request, keeps_body=True):
    started = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        for start in range(0, len(request), 1 << 18):
            writer.write(request[start : start + (1 << 18)])
            await writer.drain()
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").lower().split("\r\n")[:-2]
        reply = Reply(int(first.split()[1]), dict(line.split(": ", 1) for line in lines), [], [])
        async for part in _parts(reader, reply.headers):
            reply.parts.append(part if keeps_body else b"")
            reply.times.append(time.perf_counter() - started)
        return reply
    finally:
        writer.transport.abort()


async def _parts(reader, headers):
    if "content-length" in headers:
        for left in range(int(headers["content-length"]), 0, -(1 << 20)):
            yield await reader.readexactly(min(left, 1 << 20))
        return
    while size := int(await reader.readline(), 16):
        yield (await reader.readexactly(size + 2))[:-2]


async def metric(port, name):
    text = (await ask(port, as_request("/metrics"))).body.decode()
    return sum(map(float, re.findall(rf"(?m)^{re.escape(name)}\S* (.*)", text)))
