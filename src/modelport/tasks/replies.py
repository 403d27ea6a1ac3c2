"""A generation as text, piece by piece."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from modelport.generation.generator import Begun, StopTest

_CONTEXT = 4  # Tokens before the new ones. Some tokenizers drop the space that a text begins with.


def stop_test(tokenizer: Any, stops: Sequence[str]) -> StopTest | None:
    """Whether the last token completes one of these strings. It may go on beyond it."""
    if not stops:
        return None
    reach = max(len(stop.encode()) for stop in stops) + _CONTEXT

    def is_finished(tokens: Sequence[int]) -> bool:
        before, text = (tokenizer.decode(list(tokens[-reach:end]), skip_special_tokens=False) for end in (-1, None))
        known = len(before.rstrip("\ufffd"))
        return any(stop in text[max(0, known - len(stop) + 1) :] for stop in stops)

    return is_finished


def new_text(tokenizer: Any, tokens: Sequence[int], start: int, is_joined: bool) -> str:
    """That of the tokens from `start` on. If it `is_joined` to those before, a space between the two is kept."""
    context = list(tokens[max(0, start - _CONTEXT) : start]) if is_joined else []
    before, text = tokenizer.decode(context), tokenizer.decode([*context, *tokens[start:]])
    return str(text[len(before) :] if text.startswith(before) else tokenizer.decode(list(tokens[start:])))


class Reply:
    """One piece for each step, which is empty while a character or a stop string may be incomplete.

    A stop string is left out. At the end, `is_cut` says that the limit of tokens ended it.
    """

    def __init__(self, begun: Begun, tokenizer: Any, is_joined: bool, prompt_tokens: int) -> None:
        self.prompt_tokens, self.new_tokens, self.is_cut = prompt_tokens, 0, False
        self._begun, self._tokenizer, self._is_joined = begun, tokenizer, is_joined

    def __iter__(self) -> Iterator[str]:
        stops, held = self._begun.course.options.stops, ""
        for piece in self._pieces():
            held += piece
            if found := [held.index(stop) for stop in stops if stop in held]:
                self.is_cut = False
                yield held[: min(found)]
                return
            begun = (size for stop in stops for size in range(1, len(stop)) if held.endswith(stop[:size]))
            safe = len(held) - max(begun, default=0)
            yield held[:safe]
            held = held[safe:]
        yield held

    def _pieces(self) -> Iterator[str]:
        course, row = self._begun.course, list[int]()
        shown, is_joined = course.start - course.forced, self._is_joined
        for tokens in self._begun.steps:
            row = tokens[0].tolist()
            self.new_tokens, self.is_cut = len(row) - course.start, not course.ends(tokens)[0]
            piece = new_text(self._tokenizer, row, shown, is_joined)
            if not piece or piece.endswith("\ufffd"):
                yield ""
            else:
                shown, is_joined = len(row), True
                yield piece
        yield new_text(self._tokenizer, row, shown, is_joined)
