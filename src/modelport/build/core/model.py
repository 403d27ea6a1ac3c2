"""A model with several entries, as a user describes it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Model:
    """`entries` maps each name to a module, or to a bound method of one.

    `constants` (JSON values, or methods that return one) and `assets` (files or folders) travel in the bundle.
    `state` gives each streaming entry's pairs: from an output's name to the input that it feeds on the next call.

    Samples are a mapping from each entry's name to that entry's samples. With `whole`, the module or method that
    calls the entries, they are its samples instead: the entries' inputs are captured, and the parts verified chained.
    """

    entries: Mapping[str, Any]
    constants: Mapping[str, Any] = field(default_factory=dict)
    assets: Mapping[str, str | os.PathLike[str]] = field(default_factory=dict)
    state: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    whole: Any = None
