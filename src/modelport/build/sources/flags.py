"""The parameters of a model file's functions, from command-line flags."""

import argparse
import enum
import re
import types
import typing
from collections.abc import Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from modelport.runtime.core.errors import InputError


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_flags(flags: Sequence[str], known: Mapping[str, Parameter]) -> dict[str, Any]:
    """A flag that is not `known` gives its words as a text, or True without any."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser._negative_number_matcher = re.compile("-[^-]")  # So that -1e-3 is a value.
    for flag in dict.fromkeys(word.partition("=")[0] for word in flags if re.match(r"--\w", word)):
        parser.add_argument(flag, nargs="*")
    given, rest = parser.parse_known_args(flags)
    if rest:
        raise InputError(f'Unexpected argument "{rest[0]}". A model file\'s parameters are given as --name value.')
    values = {}
    for name, words in vars(given).items():
        if name not in known and name.removeprefix("no_") in known and not words:
            name, words = name.removeprefix("no_"), ["false"]
        if name in known:
            values[name] = convert_flag(known[name], words)
        else:
            values[name] = " ".join(words) if words else True
    return values


def convert_flag(parameter: Parameter, words: list[str]) -> Any:
    kind = parameter.annotation
    if kind is parameter.empty or isinstance(kind, str):
        kind = str if parameter.default is None or parameter.default is parameter.empty else type(parameter.default)
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        kind = next(option for option in typing.get_args(kind) if option is not type(None))
    container = typing.get_origin(kind) or kind
    try:
        if container in (list, tuple, Sequence):
            default = parameter.default if isinstance(parameter.default, list | tuple) else ()
            item = next(iter(typing.get_args(kind)), type(default[0]) if default else str)
            items = [_convert(item, part) for word in words for part in word.split(",")]
            return tuple(items) if container is tuple else items
        (word,) = words or (["true"] if kind is bool else [])
        return _convert(kind, word)
    except (ValueError, KeyError):
        wanted = str(kind).removeprefix("typing.") if typing.get_args(kind) else kind.__name__
        raise InputError(f'{flag_of(parameter.name)} takes one {wanted}, not "{" ".join(words)}".') from None


def _convert(kind: Any, word: str) -> Any:
    if typing.get_origin(kind) is typing.Literal:
        return {str(choice): choice for choice in typing.get_args(kind)}[word]
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return {name: member for member in kind for name in (member.name, str(member.value))}[word]
    if kind is bool:
        return TypeAdapter(bool).validate_python(word)
    return kind(word) if isinstance(kind, type) and issubclass(kind, int | float | Path) else word
