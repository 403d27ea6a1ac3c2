"""The KV caches of recent texts, so that a prompt that begins like one of them is not read from its start."""

import os
from dataclasses import dataclass

import numpy as np

from modelport.runtime.core.tensors import Array
from modelport.runtime.engines.runner import ReusableRun

_MOST_TEXTS = 64
_LEAST_TOKENS = 16  # Reading fewer takes hardly longer than reading one.


@dataclass(frozen=True, eq=False)
class _Kept:
    tokens: Array
    side: int
    run: ReusableRun
    size: int


class PromptCache:
    """It holds up to `most_bytes`, and drops the text that was used longest ago.

    A `side` counts the rotary switches that a text had passed when it was read. Keys from another side are of no use.
    The list is replaced and never changed, so threads need no lock: a race can only lose a text.
    """

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._kept: list[_Kept] = []
        self._process = os.getpid()

    def find(self, tokens: Array, side: int) -> tuple[ReusableRun, int] | None:
        """A copy of the KV cache for as many of these tokens as possible, and how many those are."""
        matches = [(_count_common(each.tokens, tokens), each) for each in self._current() if each.side == side]
        length, best = max(matches, key=lambda match: match[0], default=(0, None))
        if best is None or length < _LEAST_TOKENS:
            return None
        self._kept = [*(each for each in self._kept if each is not best), best]
        return best.run.copy(length), length

    def keep(self, tokens: Array, side: int, run: ReusableRun) -> None:
        """`run` has read these tokens in its first row."""
        size = run.count_bytes(1, 0, len(tokens))
        if len(tokens) < _LEAST_TOKENS or size > self.most_bytes:
            return
        kept = []
        for each in self._current():
            common = _count_common(each.tokens, tokens) if each.side == side else 0
            if common == len(tokens):
                return
            if common < len(each.tokens):
                kept.append(each)
        while len(kept) >= _MOST_TEXTS or sum(each.size for each in kept) + size > self.most_bytes:
            del kept[0]
        self._kept = kept  # What was dropped is freed before the copy is made.
        self._kept = [*kept, _Kept(tokens.copy(), side, run.copy(len(tokens)), size)]

    def _current(self) -> list[_Kept]:
        """A forked child has its own runtime, to which its parent's KV caches do not belong."""
        if self._process != os.getpid():
            self._kept, self._process = [], os.getpid()
        return self._kept


def _count_common(one: Array, other: Array) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if differences.size else length
