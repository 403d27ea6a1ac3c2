"""Vary the samples' texts, for a model that takes strings."""

import string
from typing import Literal, TypeAlias

import numpy as np

from modelport.runtime.core.tensors import Array

Wording: TypeAlias = Literal["sampled", "upper", "punctuated", "spaced", "empty", "unknown", "long", "foreign"]

WORDINGS: dict[Wording, str] = {
    "upper": "text in capitals",
    "punctuated": "punctuation in the text",
    "spaced": "tabs, line ends and runs of spaces in the text",
    "empty": "some texts empty",
    "unknown": "words that the samples do not hold",
    "long": "long texts",
    "foreign": "letters beyond ASCII",
}
_MARKS = {
    "punctuated": list(string.punctuation),
    "spaced": ["  ", "\t", "\n", "\r\n", " \v", "\f", "\u00a0", "\u3000"],
    "foreign": ["É", "é", "ß", "İ", " Ω ", " 猫 ", "’", "🙂"],  # noqa: RUF001
}


def reworded(texts: Array, wording: Wording, random: np.random.Generator) -> Array:
    def change(number: int, text: str) -> str:
        if marks := _MARKS.get(wording):
            place = int(random.integers(len(text) + 1))
            return text[:place] + marks[number % len(marks)] + (text.upper() if number % 3 == 2 else text)[place:]
        if wording == "unknown":
            return " ".join("".join(random.choice(list(string.ascii_lowercase), 5)) for _ in range(1 + number % 3))
        changed = {"upper": text.upper(), "empty": text * (number % 2), "long": " ".join([text] * (1 + number % 40))}
        return changed.get(wording, text)

    return np.array([change(*each) for each in enumerate(texts.ravel().tolist())], str).reshape(texts.shape)
