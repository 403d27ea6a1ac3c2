"""OpenAI's `/v1/chat/completions` and `/v1/completions`. Generations take turns, a token each."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from modelport.runtime.core.errors import InputError, ModelportError
from modelport.runtime.server.batcher import Batcher, Waiting
from modelport.runtime.server.bodies import parse, reply
from modelport.runtime.server.fields import refuse_unread
from modelport.runtime.server.limits import MOST_CHARACTERS, Refused, ServerLimits, check_size
from modelport.runtime.tasks.chat import as_messages
from modelport.runtime.tasks.plain import json_bytes
from modelport.runtime.tasks.predictor import TaskPredictor
from modelport.runtime.tasks.replies import Reply

T = TypeVar("T")

_AT_ONCE = 4  # Generations, each of which holds a cache. The others wait.
_LONGEST_REPLY = 32768  # Tokens.
_SAME_NAME = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed"}
# What is not offered, with the values at which each changes nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}


class CompletionBody(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: Any = None
    prompt: str | list[str] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def options(self) -> dict[str, Any]:
        more = self.model_extra or {}
        refuse_unread({name: value for name, value in more.items() if name not in _SAME_NAME}, _IDLE)
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        check_size(limit or 0, _LONGEST_REPLY, "new tokens to generate")
        own = {"max_new_tokens": limit, "stop_strings": self.stop, "chat_template_kwargs": self.chat_template_kwargs}
        return own | {name: more[name] for name in _SAME_NAME & more.keys()} | {"num_beams": 1 if self.stream else None}


class CompletionRoutes:
    def __init__(self, predictor: TaskPredictor | None, name: str, batcher: Batcher, limits: ServerLimits) -> None:
        self._predictor, self._name, self._batcher, self._limits = predictor, name, batcher, limits
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def chat(self, request: Request, body: bytes) -> Response:
        given = parse(CompletionBody, body)
        refuse_unread({"prompt": given.prompt}, {})
        messages = [
            each | {"role": "system"} if each["role"] == "developer" else each for each in as_messages(given.messages)
        ]
        check_size(len(json_bytes(messages)), MOST_CHARACTERS, "characters of messages")
        return await self._answer("chat", given, [messages])

    async def completions(self, request: Request, body: bytes) -> Response:
        given = parse(CompletionBody, body)
        refuse_unread({"messages": given.messages, "chat_template_kwargs": given.chat_template_kwargs}, {})
        prompts = [given.prompt] if isinstance(given.prompt, str) else given.prompt
        if not prompts:
            raise InputError("prompt must be a text or a list of texts.")
        check_size(len(prompts), self._limits.inputs, "prompts")
        check_size(max(map(len, prompts)), MOST_CHARACTERS, "characters in one prompt")
        return await self._answer("text", given, prompts)

    async def _answer(self, kind: Literal["chat", "text"], given: CompletionBody, items: list[Any]) -> Response:
        predictor, options = self._predictor, given.options()
        if predictor is None or (predictor.record.name, predictor.record.medium) != ("generate", "text"):
            raise Refused(404, "This model does not generate text for a prompt. Use /predict.")
        replies = [await self._run(lambda item=item: predictor.reply(item, options)) for item in items]  # type: ignore[misc]
        title = "text_completion" if kind == "text" else "chat.completion" + ".chunk" * bool(given.stream)
        prefix = "chatcmpl" if kind == "chat" else "cmpl"
        identifier = f"{prefix}-{secrets.token_hex(12)}"
        head = {"id": identifier, "object": title, "created": int(time.time()), "model": self._name}
        if given.stream:
            events = self._events(kind, replies, bool((given.stream_options or {}).get("include_usage")))
            lines = (b"data: %b\n\n" % (json_bytes(head | event) if event else b"[DONE]") async for event in events)
            return StreamingResponse(lines, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        choices = []
        for index, each in enumerate(replies):
            text = "".join([piece async for piece in self._pieces(each)])
            said = {"text": text} if kind == "text" else {"message": {"role": "assistant", "content": text}}
            choices.append(_choice(index, said, each))
        return reply(head | {"choices": choices, "usage": _usage(replies)})

    async def _events(self, kind: str, replies: list[Reply], has_usage: bool) -> AsyncIterator[dict[str, Any] | None]:
        def said(**delta: str) -> dict[str, Any]:
            return {"text": delta.get("content", "")} if kind == "text" else {"delta": delta}

        try:
            for index, each in enumerate(replies):
                yield {"choices": [_choice(index, said(role="assistant", content=""))]}
                async for piece in self._pieces(each):
                    yield {"choices": [_choice(index, said(content=piece))]}
                yield {"choices": [_choice(index, said(), each)]}
        except ModelportError as error:  # The status has been sent.
            yield {"error": {"message": str(error), "type": "server_error", "param": None, "code": None}}
            return
        if has_usage:
            yield {"choices": [], "usage": _usage(replies)}
        yield None

    async def _pieces(self, reply: Reply) -> AsyncIterator[str]:
        pieces: Iterator[str] = iter(reply)
        async with self._turns:
            while (piece := await self._run(lambda: next(pieces, None))) is not None:
                if piece:
                    yield piece

    async def _run(self, work: Callable[[], T]) -> T:
        result: T = await self._batcher.submit(Waiting(lambda _: [work()], None, None, 1))
        return result


def _choice(index: int, said: dict[str, Any], ended: Reply | None = None) -> dict[str, Any]:
    reason = None if ended is None else "length" if ended.is_cut else "stop"
    return {"index": index, **said, "logprobs": None, "finish_reason": reason}


def _usage(replies: list[Reply]) -> dict[str, int]:
    given, generated = sum(each.prompt_tokens for each in replies), sum(each.new_tokens for each in replies)
    return {"prompt_tokens": given, "completion_tokens": generated, "total_tokens": given + generated}
