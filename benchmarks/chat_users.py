"""Chat users of `modelport serve`, beside those of llama.cpp's server with as many slots.

python benchmarks/chat_users.py DATA BUNDLE [--llama-server PROGRAM --gguf FILE]

Each user streams 128 tokens for a question that the server has not seen. Rounds alternate, and the best counts.
"""

import argparse
import asyncio
import contextlib
import itertools
import socket
import subprocess
import time
from pathlib import Path

from http_client import as_request, ask, serving
from sentences import sentences_of

from modelport.runtime.system.cpu import default_threads, this_cpu

USERS, TOKENS, ROUNDS, TURNS = 8, 128, 5, 10
TARGETS = {"one user": 3, "llama.cpp": 1.25, "no cache": 0.1}


@contextlib.contextmanager
def llama_server(program, gguf):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    sizes = ["--parallel", USERS, "--ctx-size", USERS * 1024, "--threads", default_threads()]
    line = [program, "--model", gguf, "--host", "127.0.0.1", "--port", port, "--offline", *sizes]
    with subprocess.Popen(list(map(str, line)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not is_up(port):
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()


def is_up(port):
    with contextlib.suppress(OSError):
        return asyncio.run(ask(port, as_request("/health"))).status == 200
    return False


async def chat(port, messages, tokens=TOKENS):
    """The answer, its tokens, and the seconds to its first."""
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = await ask(port, as_request("/v1/chat/completions", body))
    *events, last = reply.events()
    text = "".join(each["choices"][0]["delta"].get("content") or "" for each in events)
    parts = zip(reply.parts, reply.times, strict=True)
    first = next(seconds for part, seconds in parts if part.count(b'"content":"') > part.count(b'"content":""'))
    return text, last["usage"]["completion_tokens"], first


def question(sentence):
    return {"role": "user", "content": f"{sentence}\nWrite a long story about a film with that review."}


async def together(port, sentences):
    """Tokens a second in all, and the texts."""
    started = time.perf_counter()
    answers = await asyncio.gather(*(chat(port, [question(each)]) for each in sentences))
    return sum(each[1] for each in answers) / (time.perf_counter() - started), [each[0] for each in answers]


async def throughput(ports, sentences):
    """The best rate of each server for one user and for all, and how many of their texts were those they get alone."""
    rates, same = {}, {}
    for _ in range(ROUNDS):
        one, *several = itertools.islice(sentences, USERS + 1)
        for name, port in ports.items():
            found = [(await together(port, users)) for users in ([one], several)]
            rates[name] = [max(best, each[0]) for best, each in zip(rates.get(name, (0, 0)), found, strict=True)]
            same[name] = found[1][1]
    for name, port in ports.items():
        alone = [(await together(port, [each]))[1][0] for each in several]
        same[name] = sum(ours == theirs for ours, theirs in zip(alone, same[name], strict=True))
    return rates, same


async def tenth_turn(port, sentences):
    """Its messages, its answer, and the seconds to its first token."""
    messages = []
    for _ in range(TURNS):
        messages.append(question(next(sentences)))
        text, _, first = await chat(port, messages)
        messages.append({"role": "assistant", "content": text})
    return messages[:-1], text, first


def main(arguments):
    sentences = iter(dict.fromkeys(sentences_of(arguments.data)))
    with contextlib.ExitStack() as stack:
        ports = {"modelport": stack.enter_context(serving(arguments.bundle)).port}
        if arguments.llama_server:
            ports["llama.cpp"] = stack.enter_context(llama_server(arguments.llama_server, arguments.gguf))
        rates, same = asyncio.run(throughput(ports, sentences))
        turns = [asyncio.run(tenth_turn(ports["modelport"], sentences)) for _ in range(3)]
    print(f"{this_cpu()}, {default_threads()} threads. Tokens a second in all\n")
    print(f"| Server | 1 user | {USERS} users | Texts as alone |\n|---|---|---|---|")
    for name, (one, all_users) in rates.items():
        print(f"| {name} | {one:.0f} | {all_users:.0f} | {same[name]} of {USERS} |")
    over = {"one user": rates["modelport"][0]} | {name: rates[name][1] for name in rates.keys() - {"modelport"}}
    for name, rate in over.items():
        print(f"{rates['modelport'][1] / rate:.2f}× {name}; target {TARGETS[name]}")
    for messages, text, first in turns:
        with serving(arguments.bundle) as fresh:
            asyncio.run(chat(fresh.port, [{"role": "system", "content": "Warm up."}], 8))
            uncached, _, slow = asyncio.run(chat(fresh.port, messages))
        print(
            f"Turn {TURNS}: first token after {1000 * first:.0f} ms, and {1000 * slow:.0f} with no cache: "
            f"{first / slow:.3f}; target {TARGETS['no cache']}. Same text: {text == uncached}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with sst2/dev.tsv")
    parser.add_argument("bundle", type=Path, help="a bundle that chats")
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server, built for this CPU")
    parser.add_argument("--gguf", type=Path, help="the same model in q8_0")
    main(parser.parse_args())
