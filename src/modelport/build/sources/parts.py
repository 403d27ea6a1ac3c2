"""Take a modelport.Model apart, whatever the framework of its entries."""

import functools
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelport.build.core.model import Model
from modelport.build.sources.source import Context, Source, SourceEntry
from modelport.runtime.core.errors import InputError


def check_name(kind: str, name: str) -> None:
    if not re.fullmatch(r"\w[\w. -]*", str(name)):
        raise InputError(f'The {kind} name "{name}" cannot be a file name. Use letters, digits, ".", "_" and "-".')


def open_parts(model: Model, source: Source, context: Context, open_entry: Callable[[str, Any], SourceEntry]) -> None:
    for name in context.entries or model.entries:
        if name not in model.entries:
            raise InputError(f'The model has no entry "{name}". It has {", ".join(model.entries)}.')
        source.entries[name] = open_entry(name, model.entries[name])
    for name, value in model.constants.items():
        add_constant(source, name, value)
    for name, path in model.assets.items():
        check_name("asset", name)
        if not Path(path).exists():
            raise InputError(f'The asset "{name}" is {path}, which does not exist. Check the path.')
    source.assets = {
        name: functools.partial(shutil.copytree if Path(path).is_dir() else shutil.copyfile, Path(path))
        for name, path in model.assets.items()
    }


def add_constant(source: Source, name: str, value: Any) -> None:
    try:
        result = value() if callable(value) else value
        source.constants |= json.loads(json.dumps({name: result}, allow_nan=False, default=_as_list))
    except (TypeError, ValueError) as error:
        raise InputError(f'The model\'s constants must be JSON values, and "{name}" is not: {error}.') from None
    source.getters += (name,) * callable(value)


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()
