"""Messages to a prompt, by the model's chat template. A template is a stranger's program, so it runs in a sandbox."""

from __future__ import annotations

import datetime
import json
import re
import reprlib
from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from modelport.core.errors import InputError, first_line

Messages = list[dict[str, Any]]

_MOST_CHARACTERS = 8_000_000
_TRAINING_MARKS = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Mapping) and "role" in item[0]


def as_messages(item: Any) -> Messages:
    """A content may be a list of parts, as OpenAI's clients send it, if all of them are text."""
    if not is_chat(item) or not all(isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in item):
        raise InputError(f'A chat is a list such as [{{"role": "user", "content": "Hi"}}], not {reprlib.repr(item)}.')
    return [{**each, "content": _content(each)} for each in item]


def _content(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if content is None and "tool_calls" in message:
        return ""
    parts: list[Any] = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f'The "content" of a message must be text, and is {reprlib.repr(content)}.')
    return "".join(map(str, texts))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(each) if isinstance(each, Sized) else abs(each) for each in (left, right)]
        if max(sizes) > 1000 if operator == "**" else sizes[0] * sizes[1] > _MOST_CHARACTERS:
            raise SecurityError("it computes something too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    """`folder` is a saved tokenizer's."""

    def __init__(self, folder: Path) -> None:
        config, file = json.loads((folder / "tokenizer_config.json").read_text("utf-8")), folder / "chat_template.jinja"
        source = file.read_text("utf-8") if file.exists() else config["chat_template"]
        tokens = {name: token for name, token in config.items() if name.endswith("_token") and token}
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        known = {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}
        known |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
        plain = _TRAINING_MARKS.sub(lambda found: f"{found[1]}{'endif' if found[2] else 'if true'}{found[3]}", source)
        self._template = sandbox.from_string(plain, known | {"tools": None, "documents": None})

    def prompt(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        """It ends where the assistant's answer begins. If the last message is the assistant's, that is continued."""
        last = messages[-1]
        is_continued = last["role"] == "assistant"
        text = self._render({**variables, "messages": messages, "add_generation_prompt": not is_continued})
        if not is_continued:
            return text
        said = last["content"] if last["content"] in text else last["content"].strip()
        if not said or said not in text:
            raise InputError("The assistant's last message cannot be continued. End the chat with the user's message.")
        return text[: text.rindex(said) + len(said)]

    def _render(self, variables: Mapping[str, Any]) -> str:
        parts, size = [], 0
        try:
            for part in self._template.generate(variables):
                parts.append(part)
                if (size := size + len(part)) > _MOST_CHARACTERS:
                    raise SecurityError(f"it writes more than {_MOST_CHARACTERS:,} characters")
        except SecurityError as error:
            raise InputError(f"The model's chat template was stopped: {first_line(error, 200)}") from None
        except Exception as error:  # A template can raise anything.
            raise InputError(f"The model's chat template refuses these messages: {str(error)[:200]}") from None
        return "".join(parts)
