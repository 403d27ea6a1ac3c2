"""Text to tokens and back, with the `tokenizers` library alone."""

import functools
import reprlib
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from modelport.runtime.core.errors import InputError, first_line, require
from modelport.runtime.generation.rules import MASK
from modelport.runtime.tasks.record import TextPreprocessing
from modelport.runtime.tasks.rows import Row

Text: TypeAlias = str | tuple[str, str]
_PAIR_KEYS = (("text", "text_pair"), ("question", "context"))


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
            side = "left" if self.preprocessing.cuts_start and not overlap else "right"
            tokenizer.enable_truncation(limit, stride=overlap, strategy=strategy, direction=side)
        return tokenizer

    def read(self, items: Sequence[Any], cuts: str = "longest_first", prefix: str | None = None) -> list[Row]:
        """What is over the limit is cut, with a note. `cuts` says which text of a pair loses its end.

        A `prefix` takes the place of the preprocessing's own.
        """
        prefix = self.preprocessing.prefix if prefix is None else prefix
        texts = [self._prepared(as_text(item), prefix) for item in items]
        encodings = self._encoded(self._cutting(self.preprocessing.limit, 0, cuts).encode_batch_fast, texts)
        note = f"was cut to the model's limit of {self.preprocessing.limit} tokens"
        return [self._row(each, note if each.overflowing else None) for each in encodings]

    def windows(self, texts: Sequence[Text], limit: int | None, overlap: int) -> list[list[Row]]:
        """For each text, or for the second of each pair, overlapping windows that cover all of it."""
        strategy = "only_second" if texts and isinstance(texts[0], tuple) else "longest_first"
        encodings = self._encoded(self._cutting(limit, overlap, strategy).encode_batch, texts)
        return [[self._row(window) for window in (each, *each.overflowing)] for each in encodings]

    def count_tokens(self, text: str) -> int:
        return len(self.whole_ids(text, adds_special=False))

    def count_prompt_tokens(self, prompt: str) -> int:
        """A prompt's tokens, with the special ones before it, and without one that ends it."""
        (row,) = self.read([prompt], prefix="")
        ids = row.inputs[self._feeds]
        last = self.tokenizer.get_added_tokens_decoder().get(int(ids[-1]))
        return len(ids) - bool(last and last.special)

    def whole_ids(self, text: str, adds_special: bool) -> list[int]:
        return list(self.whole_tokenizer.encode(text, add_special_tokens=adds_special).ids)

    @property
    def whole_tokenizer(self) -> Any:
        """A tokenizer that never truncates."""
        return self._cutting(None, 0, "")

    def _prepared(self, text: Text, prefix: str) -> Text:
        first = prefix + (text if isinstance(text, str) else text[0])
        first = first.lower() if self.preprocessing.lower_case else first
        return first if isinstance(text, str) else (first, text[1])

    @staticmethod
    def _encoded(encode: Any, texts: Sequence[Text]) -> list[Any]:
        try:
            return list(encode(list(texts)))
        except Exception as error:  # The library raises plain Exception.
            raise InputError(f"The tokenizer cannot read this input ({first_line(error, 150)}). Shorten it.") from None

    def _row(self, encoding: Any, note: str | None = None) -> Row:
        ids = np.array(encoding.ids, np.int64)
        if not len(ids):
            raise InputError("A text has no tokens, and this model cannot take that. Leave empty texts out.")
        inputs = {self._feeds: ids, "token_type_ids": np.array(encoding.type_ids, np.int64), MASK: np.ones_like(ids)}
        return Row(inputs, encoding, note)
