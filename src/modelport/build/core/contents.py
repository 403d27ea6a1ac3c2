"""What a saved model holds, as a backend's inspector tells it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from modelport.runtime.core.signature import Signature


@dataclass(frozen=True)
class Contents:
    """`files` are all that make up the model, its main file first, where that is more than the path given."""

    kind: str
    entries: dict[str, Signature]
    operators: Counter[str]
    files: tuple[Path, ...] = ()
