"""OpenAI's `/v1/chat/completions` and `/v1/completions`."""

import asyncio
import dataclasses
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from modelport.runtime.server.bodies import parse
from modelport.runtime.server.choices import LOGPROB_BYTES, Choice, Delta
from modelport.runtime.server.completion_body import ChatBody, TextBody, check_options
from modelport.runtime.server.limits import MOST_CHARACTERS, check_size
from modelport.runtime.server.models import Models
from modelport.runtime.server.refusals import as_refusal, error_body
from modelport.runtime.server.responses import reply
from modelport.runtime.server.sequences import Sequences, read_prompts
from modelport.runtime.server.ticket import TICKET
from modelport.runtime.tasks.chat import plain_chat
from modelport.runtime.tasks.image_chat import without_images
from modelport.runtime.tasks.kinds.generate import Prompt
from modelport.runtime.tasks.plain import json_bytes

_DELTA_BYTES = 300
_DELTAS_AT_ONCE = 32


class CompletionRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models

    async def chat(self, request: Request, body: bytes) -> Response:
        given = await parse(ChatBody, body)

        def read() -> list[Any]:
            messages = given.messages
            check_size(len(json_bytes(without_images(messages))), MOST_CHARACTERS, "characters of messages")
            return [
                [each | {"role": "system"} if each["role"] == "developer" else each for each in plain_chat(messages)]
            ]

        return await self._answer(request, given, await TICKET.get().read(read))

    async def completions(self, request: Request, body: bytes) -> Response:
        given = await parse(TextBody, body)
        return await self._answer(request, given, await TICKET.get().read(given.prompts))

    async def _answer(self, request: Request, given: ChatBody | TextBody, items: list[Any]) -> Response:
        task = self._models.choose(given.model, "generate", "text", "generate text for a prompt")
        ticket, options, copies, top = TICKET.get(), given.options(), given.n or 1, given.top
        check_size(len(items) * copies, task.limits.inputs, "prompts")
        await ticket.read(lambda: check_options(options))
        context = task.predictor.context
        sequences = Sequences(context, task.note_size)
        token_bytes = _DELTA_BYTES + (0 if top is None else LOGPROB_BYTES * (top + 1))
        prompts = sequences.admit(await read_prompts(context, items, options, is_reply=True), copies, token_bytes)
        completion = _Completion(isinstance(given, ChatBody), task.name, bool(given.stream))
        ticket.cleanup.push_async_callback(completion.close)
        for prompt in prompts:
            for copy in range(copies):
                completion.choices.append(
                    Choice(len(completion.choices), context, _reseeded(prompt, copy), top, completion.tell)
                )
        if not given.stream:
            await sequences.run(completion.choices)
            is_quick = top is None and len(completion.choices) == 1
            whole = completion.whole(copies) if is_quick else await ticket.run(lambda: completion.whole(copies))
            return reply(whole)
        await completion.start(sequences)  # What is wrong with the options shows by then, and still gets its status.
        has_usage = bool((given.stream_options or {}).get("include_usage"))
        events = completion.events(copies if has_usage else None, request.scope["path"])
        return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


def _reseeded(prompt: Prompt, copy: int) -> Prompt:
    """Each of a prompt's choices has a seed of its own, and the first has the request's."""
    if not copy or prompt.options.seed is None:
        return prompt
    seed = prompt.options.seed + (copy << 48)
    return dataclasses.replace(prompt, options=prompt.options.model_copy(update={"seed": seed}))


class _Completion:
    def __init__(self, is_chat: bool, model: str, is_streamed: bool) -> None:
        self.choices: list[Choice] = []
        self._is_chat, self._is_streamed = is_chat, is_streamed
        self._deltas: list[Delta] = []
        self._running: asyncio.Future[None] = asyncio.Future()
        self._loop, self._has_news = asyncio.get_running_loop(), asyncio.Event()
        title = "chat.completion" + ".chunk" * is_streamed if is_chat else "text_completion"
        identifier = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": identifier, "object": title, "created": int(time.time()), "model": model}

    def tell(self, delta: Delta) -> None:
        """The scheduler's threads call this. They never wait for a client to read."""
        self._deltas.append(delta)
        if self._is_streamed:
            self._loop.call_soon_threadsafe(self._has_news.set)

    async def start(self, sequences: Sequences) -> None:
        """Generate in the background. Returns once the first choice has begun."""
        self._running = asyncio.ensure_future(sequences.run(self.choices))
        self._running.add_done_callback(lambda _: self._has_news.set())
        await self._has_more()

    async def _has_more(self) -> bool:
        while not self._deltas and not self._running.done():
            await self._has_news.wait()
            self._has_news.clear()
        if not self._deltas:
            self._running.result()
        return bool(self._deltas)

    async def close(self) -> None:
        self._running.cancel()
        await asyncio.gather(self._running, return_exceptions=True)
        self.choices, self._deltas = [], []  # They refer to this, and the cycle would keep their KV caches.

    async def events(self, copies: int | None, path: str) -> AsyncIterator[bytes]:
        """With `copies`, the choices of each prompt, the last event has the usage."""
        try:
            while await self._has_more():
                some = self._deltas[:_DELTAS_AT_ONCE]
                del self._deltas[: len(some)]
                yield b"".join(map(self._event, some))
                if self._deltas:
                    await asyncio.sleep(0)
        except Exception as error:  # The status has been sent.
            yield _line(error_body(as_refusal(error, path), path))
            return
        if copies:
            yield _line(self._head | {"choices": [], "usage": _usage(self.choices, copies)})
        yield b"data: [DONE]\n\n"

    def _event(self, delta: Delta) -> bytes:
        """The reason comes in an event of its own."""
        parts = [delta]
        if delta.finish_reason and (delta.text or delta.tokens):
            parts = [dataclasses.replace(delta, finish_reason=None), Delta(delta.choice, "", [], delta.finish_reason)]
        return b"".join(_line(self._head | {"choices": [self._described(each)]}) for each in parts)

    def whole(self, copies: int) -> dict[str, Any]:
        own: list[list[Delta]] = [[] for _ in self.choices]
        for delta in self._deltas:
            own[delta.choice.index].append(delta)
        joined = [_joined(deltas) for deltas in own]
        return self._head | {"choices": list(map(self._described, joined)), "usage": _usage(self.choices, copies)}

    def _described(self, delta: Delta) -> dict[str, Any]:
        choice, logprobs = delta.choice, None
        if choice.top is not None and (delta.tokens or not self._is_streamed):
            logprobs = choice.chat_logprobs(delta.tokens) if self._is_chat else choice.text_logprobs(delta.tokens)
        said: dict[str, Any]
        if not self._is_chat:
            said = {"text": delta.text or ""}
        elif not self._is_streamed:
            said = {"message": {"role": "assistant", "content": delta.text}}
        elif delta.text is None:
            said = {"delta": {"role": "assistant", "content": ""}}
        else:
            said = {"delta": {} if delta.finish_reason else {"content": delta.text}}
        return {"index": choice.index, **said, "logprobs": logprobs, "finish_reason": delta.finish_reason}


def _joined(deltas: Sequence[Delta]) -> Delta:
    text, tokens = "".join(each.text or "" for each in deltas), [token for each in deltas for token in each.tokens]
    return Delta(deltas[-1].choice, text, tokens, deltas[-1].finish_reason)


def _line(event: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % json_bytes(event)


def _usage(choices: Sequence[Choice], copies: int) -> dict[str, Any]:
    given, generated = sum(each.prompt.length for each in choices[::copies]), sum(each.new_tokens for each in choices)
    return {
        "prompt_tokens": given,
        "completion_tokens": generated,
        "total_tokens": given + generated,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in choices[::copies])},
    }
