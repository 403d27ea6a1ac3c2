"""Take a modelport.Model apart, whatever the framework of its entries."""

from __future__ import annotations

import functools
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelport.core.errors import InputError
from modelport.core.model import Model
from modelport.sources.source import Context, Source, SourceEntry


def check_name(kind: str, name: str) -> None:
    if not re.fullmatch(r"\w[\w. -]*", str(name)):
        raise InputError(f'The {kind} name "{name}" cannot be a file name. Use letters, digits, ".", "_" and "-".')


def open_parts(model: Model, source: Source, context: Context, open_entry: Callable[[Any], SourceEntry]) -> None:
    if not model.entries:
        raise InputError("The modelport.Model has no entries. Give it at least one module.")
    for name in context.entries or model.entries:
        if name not in model.entries:
            raise InputError(f'The model has no entry "{name}". It has {", ".join(model.entries)}.')
        source.entries[name] = open_entry(model.entries[name])
    try:
        source.constants = json.loads(json.dumps(dict(model.constants), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"The model's constants must be JSON values: {error}.") from None
    for name, path in model.assets.items():
        check_name("asset", name)
        if not Path(path).exists():
            raise InputError(f'The asset "{name}" is {path}, which does not exist. Check the path.')
    source.assets = {
        name: functools.partial(shutil.copytree if Path(path).is_dir() else shutil.copyfile, Path(path))
        for name, path in model.assets.items()
    }
