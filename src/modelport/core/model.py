"""A model with several entries, as a user describes it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Model:
    """`entries` maps each name to a module, or to a bound method of one.

    `constants` (JSON values) and `assets` (files or folders) travel in the bundle. Samples for such a model are a
    mapping from each entry's name to that entry's samples.
    """

    entries: Mapping[str, Any]
    constants: Mapping[str, Any] = field(default_factory=dict)
    assets: Mapping[str, str | os.PathLike[str]] = field(default_factory=dict)
