"""A generation as text, piece by piece."""

from collections.abc import Iterator, Sequence
from typing import Any

from modelport.runtime.generation.generator import StopTest
from modelport.runtime.generation.loop import Generation

_INCOMPLETE = "\ufffd"  # What a part of a character decodes to.
_MOST_BYTES = 4  # Of a character, and so the most tokens that it takes.


def stop_test(tokenizer: Any, stops: Sequence[str], start: int = 0) -> StopTest | None:
    """Whether the last token completes one of these strings, which begins at the token `start` or later."""
    if not stops:
        return None
    reach = max(len(stop.encode()) for stop in stops) + _MOST_BYTES

    def is_finished(tokens: Sequence[int]) -> bool:
        before, text = (_ending(tokenizer, tokens, start, reach, end) for end in (len(tokens) - 1, len(tokens)))
        return any(stop in text[max(0, len(before) - len(stop) + 1) :] for stop in stops)

    return is_finished


def _ending(tokenizer: Any, tokens: Sequence[int], start: int, reach: int, end: int) -> str:
    """The text of about the last `reach` tokens, up to `end`, in whole characters.

    Under byte fallback, a part of a character at either end would spoil its whole run of bytes.
    """
    first = max(start, len(tokens) - reach)
    firsts = range(first, max(start - 1, first - _MOST_BYTES), -1)
    first = next((each for each in firsts if _begins_character(tokenizer, tokens, each)), first)
    ends = range(end, max(first - 1, end - _MOST_BYTES), -1)
    texts = (tokenizer.decode(list(tokens[first:each]), skip_special_tokens=False) for each in ends)
    return str(max((text.rstrip(_INCOMPLETE) for text in texts), key=len, default=""))


def _begins_character(tokenizer: Any, tokens: Sequence[int], place: int) -> bool:
    texts = (tokenizer.decode(list(tokens[place : place + count])) for count in range(1, _MOST_BYTES + 1))
    return any(not text.startswith(_INCOMPLETE) for text in texts)


def new_text(tokenizer: Any, tokens: Sequence[int], context: int, start: int) -> str:
    """The text of the tokens from `start` on. Those from `context` on are read too, to keep a space between.

    `context` has to be where a character begins.
    """
    before, text = tokenizer.decode(list(tokens[context:start])), tokenizer.decode(list(tokens[context:]))
    return str(text[len(before) :] if text.startswith(before) else tokenizer.decode(list(tokens[start:])))


class Reply:
    """Gives one piece for each step, which is empty while a character or a stop string may be incomplete.

    A stop string is left out. Once it `is_over`, `is_cut` says that the limit of tokens ended it.
    """

    def __init__(self, generation: Generation, tokenizer: Any, is_joined: bool) -> None:
        self.generation, self.new_tokens, self.is_over, self.is_cut = generation, 0, False, False
        self._tokenizer, self._held = tokenizer, ""
        self._given = self._shown = generation.state.start - generation.state.forced
        self._context = 0 if is_joined else self._shown
        self._stream: Any = None

    def __iter__(self) -> Iterator[str]:
        for _ in self.generation.steps:
            yield self.take()
            if self.is_over:
                return

    def take(self) -> str:
        """The piece that the generation's last step has added."""
        generation, row = self.generation, self.generation.tokens[0].tolist()
        self.new_tokens = len(row) - generation.state.start
        held = self._held + self._decode(row)
        if generation.is_done:
            self.is_over, self.is_cut = True, not generation.state.ends(generation.tokens)[0]
            held += new_text(self._tokenizer, row, self._context, self._shown)
        stops = generation.state.options.stops
        if found := [held.index(stop) for stop in stops if stop in held]:
            self.is_over, self.is_cut = True, False
            return held[: min(found)]
        starts = (start for start in range(len(held)) if any(stop.startswith(held[start:]) for stop in stops))
        safe = len(held) if self.is_over else next(starts, len(held))
        self._held = held[safe:]
        return held[:safe]

    def _decode(self, row: list[int]) -> str:
        from tokenizers.decoders import DecodeStream

        tokenizer = self._tokenizer
        if self._stream is None:  # It would give again a context that ends in a broken character.
            context = row[self._context : self._shown]
            is_whole = not tokenizer.decode(context).endswith(_INCOMPLETE)
            self._stream = DecodeStream(context if is_whole else [], skip_special_tokens=True)
        try:
            piece = self._stream.step(tokenizer, row[self._given :])
        except Exception:  # Bytes that are no character have spoilt the text before them.
            piece, self._stream = tokenizer.decode(row[self._shown :]), None
        self._given = len(row)
        if piece:
            self._context, self._shown = self._shown, self._given
        return piece or ""
