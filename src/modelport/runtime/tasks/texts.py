"""Text to tokens and back, with the `tokenizers` library alone."""

import functools
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from modelport.runtime.core.errors import InputError, first_line, require
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.generation.rules import MASK
from modelport.runtime.tasks.record import TextPreprocessing
from modelport.runtime.tasks.rows import Row

T = TypeVar("T")
Text: TypeAlias = str | tuple[str, str]
_PAIR_KEYS = (("text", "text_pair"), ("question", "context"))
_AT_ONCE = 256, 30_000  # Texts and characters. The tokenizer takes a few milliseconds for so many.


def as_text(item: Any) -> Text:
    """A pair is a tuple, a list inside the list of inputs, or a dict as transformers' pipelines take it."""
    given = item
    if isinstance(item, dict):
        keys = next((keys for keys in (*_PAIR_KEYS, ("text",)) if set(keys) == item.keys()), ())
        item = [item[key] for key in keys] if len(keys) != 1 else item[keys[0]]
    is_pair = isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(part, str) for part in item)
    if not is_pair and not isinstance(item, str):
        raise InputError(f"This model takes text, or a pair of texts as a tuple, and was given {reprlib.repr(given)}.")
    try:
        "".join(item).encode() if is_pair else item.encode()
    except UnicodeEncodeError:
        raise InputError(f"{reprlib.repr(given)} is not valid text: it has half of a surrogate pair.") from None
    return (item[0], item[1]) if is_pair else item


def with_prefix(prefix: str, text: Text) -> Text:
    return prefix + text if isinstance(text, str) else (prefix + text[0], text[1])


def count_characters(item: Any) -> int:
    """Of a text, or of all those in a pair or a chat."""
    if isinstance(item, str):
        return len(item)
    parts = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
    return sum(map(count_characters, parts))


def in_parts(items: Iterable[T], most_items: int, most_characters: int) -> Iterator[list[T]]:
    part: list[T] = []
    characters = 0
    for item in items:
        part.append(item)
        characters += count_characters(item)
        if len(part) == most_items or characters >= most_characters:
            yield part
            part, characters = [], 0
    if part:
        yield part


class TextReader:
    def __init__(self, preprocessing: TextPreprocessing, file: Path, feeds: str) -> None:
        require("tokenizers", "text", "Reading text")
        if not (installed := version("tokenizers")).startswith("0."):
            raise InputError(f'tokenizers {installed} has another API than 0.x. Run: pip install "tokenizers<1"')
        self.preprocessing, self._feeds = preprocessing, feeds
        self._source = file.read_text("utf-8")
        # A tokenizer keeps its limit as state, so each way of cutting has its own, and any thread may use it.
        self._cutting = functools.cache(self._open)
        self.tokenizer = self._cutting(preprocessing.limit, 0, "longest_first")

    def _open(self, limit: int | None, overlap: int, strategy: str) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self._source)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if limit:
            side = "right" if overlap else self._side
            tokenizer.enable_truncation(limit, stride=overlap, strategy=strategy, direction=side)
        return tokenizer

    def read(
        self, items: Iterable[Any], cuts: str = "longest_first", prefix: str | None = None, limit: int | None = None
    ) -> list[Row]:
        """What is over the limit is cut, with a note. `cuts` says which text of a pair loses its end.

        A `prefix` or a `limit` takes the place of the preprocessing's own.
        """
        prefix = self.preprocessing.prefix if prefix is None else prefix
        limit = limit or self.preprocessing.limit
        tokenizer, note = self._cutting(limit, 0, cuts), f"was cut to the model's limit of {limit} tokens"
        # A query, or a text with many labels, comes many times.
        shortened = functools.lru_cache(2)(functools.partial(self._shortened, limit or 0))
        rows = []
        for texts in in_parts((self._prepared(as_text(item), prefix) for item in items), *_AT_ONCE):
            check_wanted()
            is_long = [limit and isinstance(text, tuple) and count_characters(text) > 4 * limit for text in texts]
            usual = [text for text, long in zip(texts, is_long, strict=True) if not long]
            # The fast call leaves a second text's token type to the post-processor, and not every one sets it.
            has_pairs = any(isinstance(text, tuple) for text in usual)
            encodings = iter(_tokenized(tokenizer.encode_batch if has_pairs else tokenizer.encode_batch_fast, usual))
            for text, long in zip(texts, is_long, strict=True):
                each = (
                    self._paired(tokenizer, shortened(text[0]), shortened(("", text[1]))) if long else next(encodings)
                )
                rows.append(Row(self._inputs(each), None, note if each.overflowing else None))
        return rows

    def _shortened(self, limit: int, text: Text) -> tuple[Any, int]:
        """One text of a pair, cut to just over the limit, and how many tokens it had.

        The tokenizer would pair each window of what it cuts from one text with each of the other. The second text
        comes after an empty one, so that it gets its own token type.
        """
        (encoding,) = _tokenized(self.whole_tokenizer.encode_batch, [text], add_special_tokens=False)
        length = len(encoding)
        for spare in (3, 2):  # The second cut drops the windows of the first.
            encoding.truncate(limit + spare, direction=self._side)
        return encoding, length

    def _paired(self, tokenizer: Any, first: tuple[Any, int], second: tuple[Any, int]) -> Any:
        """The longer text gets the odd token of the limit, so it has to stay the longer."""
        (one, length), (other, other_length) = first, second
        if length > other_length and len(one) == len(other):
            other = type(other).merge([other])
            other.truncate(len(one) - 1, direction=self._side)
        return _tokenized(tokenizer.post_process, one, other)

    @property
    def _side(self) -> str:
        return "left" if self.preprocessing.cuts_start else "right"

    def windows(self, texts: Sequence[Text], limit: int | None, overlap: int) -> list[list[Row]]:
        """For each text, or for the second of each pair, overlapping windows that cover all of it."""
        strategy = "only_second" if texts and isinstance(texts[0], tuple) else "longest_first"
        windows = []
        for part in in_parts(texts, *_AT_ONCE):
            check_wanted()
            for each in _tokenized(self._cutting(limit, overlap, strategy).encode_batch, part):
                windows.append([Row(self._inputs(window), window) for window in (each, *each.overflowing)])
        return windows

    def count_tokens(self, text: str) -> int:
        return len(self.whole_ids(text, adds_special=False))

    def count_prompt_tokens(self, prompt: str) -> int:
        """A prompt's tokens, with the special ones before it, and without one that ends it."""
        (row,) = self.read([prompt], prefix="")
        ids = row.inputs[self._feeds]
        last = self.tokenizer.get_added_tokens_decoder().get(int(ids[-1]))
        return len(ids) - bool(last and last.special)

    def whole_ids(self, text: str, adds_special: bool) -> list[int]:
        # Unlike encode, this lets other threads run.
        return list(self.whole_tokenizer.encode_batch_fast([text], add_special_tokens=adds_special)[0].ids)

    @property
    def whole_tokenizer(self) -> Any:
        """A tokenizer that never truncates."""
        return self._cutting(None, 0, "")

    def _prepared(self, text: Text, prefix: str) -> Text:
        first = prefix + (text if isinstance(text, str) else text[0])
        first = first.lower() if self.preprocessing.lower_case else first
        return first if isinstance(text, str) else (first, text[1])

    def _inputs(self, encoding: Any) -> Tensors:
        ids = np.array(encoding.ids, np.int64)
        if not len(ids):
            raise InputError("A text has no tokens, and this model cannot take that. Leave empty texts out.")
        inputs = {self._feeds: ids, "token_type_ids": np.array(encoding.type_ids, np.int64), MASK: np.ones_like(ids)}
        if not (self.preprocessing.pads_to_limit and (limit := self.preprocessing.limit)):
            return inputs
        fills = {self._feeds: self.preprocessing.pad_id}
        return {
            name: np.pad(array, (0, limit - len(ids)), constant_values=fills.get(name, 0))
            for name, array in inputs.items()
        }


def _tokenized(call: Any, *args: Any, **options: Any) -> Any:
    try:
        return call(*args, **options)
    except Exception as error:  # The library raises plain Exception.
        raise InputError(f"The tokenizer cannot read this input ({first_line(error, 150)}). Shorten it.") from None
