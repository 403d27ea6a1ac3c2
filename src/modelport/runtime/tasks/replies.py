"""A generation as text, piece by piece."""

from collections.abc import Iterator, Sequence
from typing import Any

from modelport.runtime.generation.generator import Generation, StopTest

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
    """One piece for each step, which is empty while a character or a stop string may be incomplete.

    A stop string is left out. At the end, `is_cut` says that the limit of tokens ended it.
    """

    def __init__(self, generation: Generation, tokenizer: Any, is_joined: bool, prompt_tokens: int) -> None:
        self.prompt_tokens, self.new_tokens, self.is_cut = prompt_tokens, 0, False
        self._generation, self._tokenizer, self._is_joined = generation, tokenizer, is_joined

    def __iter__(self) -> Iterator[str]:
        stops, held = self._generation.state.options.stops, ""
        for piece in self._pieces():
            held += piece
            if found := [held.index(stop) for stop in stops if stop in held]:
                self.is_cut = False
                yield held[: min(found)]
                return
            partial = (size for stop in stops for size in range(1, len(stop)) if held.endswith(stop[:size]))
            safe = len(held) - max(partial, default=0)
            yield held[:safe]
            held = held[safe:]
        yield held

    def _pieces(self) -> Iterator[str]:
        from tokenizers.decoders import DecodeStream

        state, tokenizer, row = self._generation.state, self._tokenizer, list[int]()
        given = shown = state.start - state.forced
        context, stream = 0 if self._is_joined else shown, None
        for tokens in self._generation.steps:
            row = tokens[0].tolist()
            self.new_tokens, self.is_cut = len(row) - state.start, not state.ends(tokens)[0]
            if stream is None:  # It would give again a context that ends in a broken character.
                is_whole = not tokenizer.decode(row[context:shown]).endswith(_INCOMPLETE)
                stream = DecodeStream(row[context:shown] if is_whole else [], skip_special_tokens=True)
            try:
                piece = stream.step(tokenizer, row[given:])
            except Exception:  # Bytes that are no character have spoilt the text before them.
                piece, stream = tokenizer.decode(row[shown:]), None
            given = len(row)
            if piece:
                context, shown = shown, given
            yield piece or ""
        yield new_text(tokenizer, row, context, shown)
