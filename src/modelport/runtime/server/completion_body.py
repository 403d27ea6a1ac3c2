"""The fields of OpenAI's two routes for completions, as options of a generation."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt

from modelport.runtime.core.errors import InputError
from modelport.runtime.server.fields import refuse_unread
from modelport.runtime.server.limits import MOST_CHARACTERS, check_size
from modelport.runtime.tasks.kinds.generate import LONGEST_REPLY, TokenIds
from modelport.runtime.tasks.plain import json_bytes

_SAME_NAME = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "forced_bos_token_id",
}
# What is not offered, with the values at which each changes nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "logit_bias": ({},),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "top_logprobs": (0,),
}
_Top = Annotated[StrictInt, Field(ge=0, le=20)]


class JsonSchema(BaseModel):
    """Its name and description are for people. The model is not shown them, nor the schema."""

    content: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def schema_to_follow(self) -> dict[str, Any] | None:
        if (self.json_schema is None) == (self.type == "json_schema"):
            raise InputError('response_format has a "json_schema" if its type is "json_schema", and only then.')
        if self.json_schema:
            return self.json_schema.content
        return {"type": "object"} if self.type == "json_object" else None


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: Any = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: Annotated[StrictInt, Field(ge=1, le=128)] | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    response_format: ResponseFormat | None = None

    @property
    def top(self) -> int | None:
        """How many of the likeliest tokens are wanted, or None for no log-probabilities."""
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        more = self.model_extra or {}
        refuse_unread({name: value for name, value in more.items() if name not in _SAME_NAME}, _IDLE)
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        check_size(limit or 0, LONGEST_REPLY, "new tokens to generate")
        schema = self.response_format and self.response_format.schema_to_follow()
        # Beams have their text only at the end.
        is_stepwise = self.stream or self.top is not None
        own = {"max_new_tokens": limit, "stop_strings": self.stop or None, "json_schema": schema}
        return own | {name: more[name] for name in _SAME_NAME & more.keys()} | {"num_beams": 1 if is_stepwise else None}


class ChatBody(_Body):
    messages: Any = None
    chat_template_kwargs: dict[str, Any] | None = None
    logprobs: StrictBool | None = None
    top_logprobs: _Top | None = None

    @property
    def top(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise InputError('"top_logprobs" needs "logprobs": true.')
        return (self.top_logprobs or 0) if self.logprobs else None

    def options(self) -> dict[str, Any]:
        return super().options() | {"chat_template_kwargs": self.chat_template_kwargs}


class TextBody(_Body):
    prompt: Any = None
    logprobs: _Top | StrictBool | None = None

    @property
    def top(self) -> int | None:
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)

    def prompts(self) -> list[str | TokenIds]:
        is_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return [_as_prompt(each) for each in (self.prompt if is_several else [self.prompt])]


def _as_prompt(given: Any) -> str | TokenIds:
    if isinstance(given, str):
        check_size(len(given), MOST_CHARACTERS, "characters in one prompt")
        return given
    if isinstance(given, list) and all(type(token) is int and 0 <= token < 1 << 31 for token in given):
        return TokenIds(given)
    raise InputError("prompt must be a text, a list of token numbers, or a list of those.")


def check_options(options: dict[str, Any]) -> None:
    check_size(len(json_bytes(options)), MOST_CHARACTERS, "characters of schema, stop strings and variables")
