"""Messages to a prompt, by the model's chat template."""

import dataclasses
import json
import re
import reprlib
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError

from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.tasks.sandbox import MOST_CHARACTERS, Sandbox

Messages = list[dict[str, Any]]

IMAGE_TYPES = ("image", "image_url")  # Of a part of a message.
_TRAINING_MARKS = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_DEFAULT, _FOR_TOOLS = "default", "tool_use"
_REASONING = ("reasoning_content", "thinking", "reasoning")


def is_chat(item: Any) -> bool:
    if not isinstance(item, list | tuple) or not item:
        return False
    return "role" in item[0] if isinstance(item[0], Mapping) else hasattr(item[0], "role")


def plain_chat(item: Any) -> Messages:
    """Its messages as plain data. Raises InputError for what is no chat."""
    messages: Any = plain_data(item) if is_chat(item) else [None]
    if not all(isinstance(each, dict) and isinstance(each.get("role"), str) for each in messages):
        raise InputError(f'A chat is a list such as [{{"role": "user", "content": "Hi"}}], not {reprlib.repr(item)}.')
    return list(messages)


def as_messages(item: Any, has_parts: bool = False) -> Messages:
    """A message may be an object, and its content a list of parts, as OpenAI's clients have them.

    Each content becomes one text. For a template that `has_parts`, a list stays one, of texts and images' places.
    """
    return [_as_message(each, _parts_of if has_parts else _text_of) for each in plain_chat(item)]


def last_text(message: Mapping[str, Any]) -> str:
    """The text that a message ends in."""
    content = message.get("content", "")
    return str(content if isinstance(content, str) else content[-1].get("text", "") if content else "")


def with_last_text(message: dict[str, Any], text: str) -> dict[str, Any]:
    content = message.get("content", "")
    if isinstance(content, str):
        return message | {"content": text}
    before = content[:-1] if content and "text" in content[-1] else content
    return message | {"content": [*before, {"type": "text", "text": text}]}


def plain_data(value: Any) -> Any:
    """All that a template may see. The sandbox would let it call the methods of any other object."""
    if isinstance(value, np.generic):
        value = value.item()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif callable(getattr(value, "model_dump", None)):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {plain_data(key): plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain_data(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str | int | float | None):
        return value if type(value) is str else json.loads(json.dumps(value))  # Without a subclass's methods.
    return f"<{type(value).__name__}>"


def _as_message(given: dict[str, Any], as_content: Callable[[Any], Any]) -> dict[str, Any]:
    """Templates test whether a key is there, so one that is null is left out."""
    message = {key: value for key, value in given.items() if value is not None}
    if "content" in message or message["role"] != "assistant":
        message["content"] = as_content(message.get("content"))
    return message


def _text_of(content: Any) -> str:
    parts: list[Any] = list(content) if isinstance(content, list | tuple) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if any(isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES for part in parts):
        raise InputError('A message has an image, and the "content" must be text for this bundle. Leave the image out.')
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f'The "content" of a message must be text, and is {reprlib.repr(content)}.')
    return "".join(map(str, texts))


def _parts_of(content: Any) -> str | list[dict[str, str]]:
    if not isinstance(content, list | tuple):
        return _text_of(content)
    return [
        {"type": "image"}
        if isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES
        else {"type": "text", "text": _text_of(part)}
        for part in content
    ]


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """The message with its reasoning under each name that clients and templates have for it."""
    reasoning = next((message[name] for name in _REASONING if name in message), None)
    return message if reasoning is None else {"thinking": reasoning} | message | {"reasoning_content": reasoning}


def new_marker() -> str:
    """A text that no message has, and that changing case or escaping leaves as it is."""
    return str(10**29 + secrets.randbelow(10**29))


class ChatTemplate:
    """`folder` is a saved tokenizer's, and `config` its settings. `literals` is all the text in its templates."""

    def __init__(self, folder: Path) -> None:
        self.config: dict[str, Any] = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
        named = {name: token for name, token in self.config.items() if name.endswith("_token") and token}
        known = {name: token["content"] if isinstance(token, dict) else token for name, token in named.items()}
        sandbox = Sandbox()
        self._templates: dict[str, Template] = {}
        self.literals: list[str] = []
        for name, source in _read_sources(folder, self.config).items():
            plain = _TRAINING_MARKS.sub(lambda mark: f"{mark[1]}{'endif' if mark[2] else 'if true'}{mark[3]}", source)
            self._templates[name] = sandbox.from_string(plain, known | {"tools": None, "documents": None})
            tree = sandbox.parse(plain)
            self.literals += [node.data for node in tree.find_all(nodes.TemplateData)]
            self.literals += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]

    def prompt(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        """The prompt, up to where the assistant's answer begins. A last message of the assistant's is continued."""
        last = messages[-1]
        if last["role"] != "assistant":
            return self.render(messages, variables, add_generation_prompt=True)
        marker = new_marker()
        marked = with_last_text(last, f"{last_text(last)}{marker} ") if "content" in last else last
        text = self.render([*messages[:-1], marked], variables, add_generation_prompt=False)
        before, found, after = text.rpartition(marker)
        if not found:
            raise InputError("The assistant's last message cannot be continued. End the chat with the user's message.")
        # A template that has trimmed the marker's space would have trimmed the message's too.
        return before.replace(f"{marker} ", "") if after.startswith(" ") else before.replace(marker, "").rstrip()

    def render(self, messages: Messages, variables: Mapping[str, Any], add_generation_prompt: bool) -> str:
        template = self._template_for(variables.get("tools"))
        chat = {"messages": list(map(_with_reasoning, messages)), "add_generation_prompt": add_generation_prompt}
        parts, size = [], 0
        try:
            for part in template.generate({**variables, **chat}):
                parts.append(part)
                if (size := size + len(part)) > MOST_CHARACTERS:
                    raise SecurityError(f"it writes more than {MOST_CHARACTERS:,} characters")
        except SecurityError as error:
            raise InputError(f"The model's chat template was stopped: {first_line(error, 200)}") from None
        except Exception as error:  # A template can raise anything.
            raise InputError(f"The model's chat template refuses these messages: {str(error)[:200]}") from None
        return "".join(parts)

    def _template_for(self, tools: Any) -> Template:
        if tools is None:
            return self._templates[_DEFAULT]
        if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
            raise InputError(f'"tools" is {reprlib.repr(tools)}. Give a list with the JSON schema of each tool.')
        return self._templates.get(_FOR_TOOLS, self._templates[_DEFAULT])


def _read_sources(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    stated = config.get("chat_template") or []
    sources = {_DEFAULT: stated} if isinstance(stated, str) else {each["name"]: each["template"] for each in stated}
    files = {_DEFAULT: "chat_template.jinja", _FOR_TOOLS: f"additional_chat_templates/{_FOR_TOOLS}.jinja"}
    sources |= {name: (folder / file).read_text("utf-8") for name, file in files.items() if (folder / file).exists()}
    return {name: source for name, source in sources.items() if name in files}
