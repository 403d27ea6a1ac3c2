"""A chat to tokens. Only the template writes control tokens: where a message spells one, that stays text.

Such a place is put between two markers before the template runs, and is then encoded without the added tokens.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from modelport.runtime.core.errors import InputError
from modelport.runtime.tasks.chat import ChatTemplate, Messages, last_text, new_marker, plain_data, with_last_text
from modelport.runtime.tasks.texts import as_text

_PLAIN_CHATS = (("user", "assistant", "user"), ("system", "user"), ("user", "assistant", "tool"))


class ChatEncoder:
    """Control tokens are the special ones, and the added ones that the template writes or its config lists.

    The assistant's own messages keep those that the model generates within an answer, such as `<think>`.
    A vision-language model's `image_tokens` are control tokens too. The first is what its template writes for an image.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Any, image_tokens: Sequence[str] = ()) -> None:
        self._template, self._tokenizer, self._image_tokens = template, tokenizer, image_tokens
        added = tokenizer.get_added_tokens_decoder()
        # White space and plain words are ordinary text, even where they are added tokens.
        special = {token.content for token in added.values() if token.special and not token.content.isspace()}
        special |= set(image_tokens)
        others = {token.content for token in added.values() if re.search(r"[^\w\s]", token.content)} - special
        structure = _structure_of(template, bool(image_tokens))
        of_turns = {token for token in others if token in structure}
        listed, literals = template.config.get("chat_control_tokens"), "\0".join(template.literals)
        written = {token for token in others if token in (literals if listed is None else listed)}
        control = special | of_turns | written
        self._in_messages = _any_of(control)
        is_strict = template.config.get("sanitize_control_tokens")
        self._in_answers = self._in_messages if is_strict else _any_of(special | of_turns)
        self._beginnings = tuple({token[:size] for token in control for size in range(1, len(token))})
        # The unknown token stands for any text that the vocabulary lacks.
        unknown = (getattr(tokenizer.model, "unk_token", None), template.config.get("unk_token"))
        self._control = {
            number: token.content
            for number, token in added.items()
            if token.content in control and token.content not in unknown
        }

    def encode(self, messages: Messages, variables: Mapping[str, Any], placeholders: Sequence[str] = ()) -> list[int]:
        """`placeholders` has the text that stands for each image."""
        variables = plain_data(variables)
        ids = self._encode(messages, variables, placeholders, breaks_ends=False)
        if any(last_text(message).rstrip().endswith(self._beginnings) for message in messages[:-1]):
            # What follows such a message may complete the control token that it begins.
            broken = self._encode(messages, variables, placeholders, breaks_ends=True)
            return min(ids, broken, key=lambda each: sum(token in self._control for token in each))
        return ids

    def _encode(
        self, messages: Messages, variables: Mapping[str, Any], placeholders: Sequence[str], breaks_ends: bool
    ) -> list[int]:
        opening, closing = new_marker(), new_marker()

        def marked(value: Any, tokens: re.Pattern[str]) -> Any:
            return _change_texts(value, lambda text: tokens.sub(rf"{opening}\g<0>{closing}", text))

        chat = [
            marked(each, self._in_answers if each["role"] == "assistant" else self._in_messages) for each in messages
        ]
        for number, message in enumerate(chat[:-1] if breaks_ends else ()):
            if (text := last_text(message).rstrip()).endswith(self._beginnings):
                chat[number] = with_last_text(message, text + closing + last_text(message)[len(text) :])
        prompt = self._template.prompt(chat, marked(variables, self._in_messages))
        as_text(prompt)  # Refuses half of a surrogate pair.
        if self._image_tokens:
            prompt = _with_placeholders(prompt, f"(?<!{opening}){re.escape(self._image_tokens[0])}", placeholders)
        # A template that splits a message can leave one marker alone. That still parts the text on its two sides.
        first, *pieces = re.split(f"{opening}({self._in_messages.pattern}){closing}|{opening}|{closing}", prompt)
        ids = self._with_control_tokens(first)
        for spelt, following in zip(pieces[::2], pieces[1::2], strict=True):
            ids += self._spelt_out(spelt) if spelt else []
            ids += _in_mid_text(self._with_control_tokens, following) if following else []
        return ids

    def _with_control_tokens(self, text: str) -> list[int]:
        """Only as the template spells them: a normaliser can make one out of other letters, such as capitals."""
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=False)  # It lets other threads run.
        ids: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            is_disguised = token in self._control and self._control[token].strip() not in text[start:end]
            ids += self._spelt_out(text[start:end]) if is_disguised else [token]
        return ids

    def _spelt_out(self, text: str) -> list[int]:
        """Encode a control token as plain text: letter by letter, if the vocabulary itself has the token."""
        for parts in ([text], text):
            ids = [token for part in parts for token in _in_mid_text(self._without_added_tokens, part)]
            if self._control.keys().isdisjoint(ids):
                return ids
        raise InputError(f"A message has {text!r}, which this model can only read as a control token. Leave it out.")

    def _without_added_tokens(self, text: str) -> list[int]:
        normalizer, splitter = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer is not None else text
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter is not None else [text]
        return [token.id for word in words for token in self._tokenizer.model.tokenize(word)]


def _in_mid_text(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Some tokenizers put a space before a text's first word. After a line break they do not."""
    line_break, ids = encode("\n"), encode(f"\n{text}")
    return ids[len(line_break) :] if ids[: len(line_break)] == line_break else encode(text)


def _with_placeholders(prompt: str, marker: str, placeholders: Sequence[str]) -> str:
    first, *others = re.split(marker, prompt)
    if len(others) != len(placeholders):
        raise InputError(
            f"The chat has {len(placeholders)} image(s), and the model's template shows it {len(others)}. "
            "Put each image into a message of the user's."
        )
    return first + "".join(placeholder + text for placeholder, text in zip(placeholders, others, strict=True))


def _structure_of(template: ChatTemplate, has_parts: bool) -> str:
    """What the template writes around the turns of plain chats."""
    texts, content = [], [{"type": "text", "text": "-"}] if has_parts else "-"
    for roles in _PLAIN_CHATS:
        with contextlib.suppress(InputError):  # Not every template has every role.
            texts.append(template.render([{"role": role, "content": content} for role in roles], {}, False))
    return "\0".join(texts)


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(token) for token in sorted(tokens, key=len, reverse=True)) or "(?!)")


def _change_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_change_texts(key, change): _change_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_change_texts(item, change) for item in value)
    return change(value) if isinstance(value, str) else value
