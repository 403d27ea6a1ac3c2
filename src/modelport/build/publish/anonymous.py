"""A report that names no sample, for the page that travels with the bundle."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from modelport.build.core.report import Report
from modelport.build.reference.reference import Reference
from modelport.build.samples.files import find_files
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import read_case

_IN_ITS_PLACE = "a sample"
# What modelport adds to a file's name. A sample that came from no file has only a number, which tells nothing.
_ADDED = re.compile(r"^chunk \d+ of |(:\d+)?( resized to .*)?$")
_NUMBERED = re.compile(r"sample \d+")
_CUT = "…"  # It ends a message that was too long.
_LEAST_CUT_CHARACTERS = 4
_LEAST_UNQUOTED_CHARACTERS = 16  # A shorter text may as well be a word of the report's own.


def sample_names(reference: Reference, location: Path | None) -> set[str]:
    """The samples' names and paths. `location` is what --samples named."""
    names = {kept.name for entry in reference.entries for kept in entry.samples}
    names |= {probe.label.partition(" from ")[2] for _, probe in reference.runs}
    names = {_ADDED.sub("", name) for name in names}
    if location is not None:
        with contextlib.suppress(InputError):  # A warning can name a file that was read and not kept.
            found = find_files(location)
            names |= {file.relative_to(found.root).as_posix() for file in found.files}
    names = {name for name in names if name and not _NUMBERED.fullmatch(name)}
    names |= {Path(name).name for name in names}
    if location is not None:
        # A bare word such as "samples" cannot be told from the report's own.
        names |= {path for path in (str(location), str(location.absolute())) if "/" in path.strip("/")}
    return names


def sample_texts(reference: Reference) -> Iterator[str]:
    """The strings that a model takes as they are, and so may quote in an error."""
    for entry in reference.entries:
        names = [spec.name for spec in entry.signature.inputs if spec.dtype.startswith("str")]
        for kept in entry.samples if names else ():
            inputs = read_case(kept.path).inputs
            yield from (str(text) for name in names if name in inputs for text in inputs[name].flat)


def without_samples(report: Report, names: set[str], texts: Iterable[str]) -> Report:
    """Every string of the report is searched, so a message need not know that it is shown on the page."""
    private = names | {repr(name)[1:-1] for name in names}
    for text in filter(str.strip, texts):
        private |= {f"'{text}'", f'"{text}"', repr(text), repr(text.encode(errors="replace"))}
        private |= {part for part in (text, *text.splitlines()) if len(part) >= _LEAST_UNQUOTED_CHARACTERS}
    whole = "\n".join(set(_strings_in(dataclasses.astuple(report))))
    found = {each for each in private if each in whole}
    if _CUT in whole:
        found |= set(_cut_short(private, whole))
    if not found:
        return report
    longest_first = "|".join(map(re.escape, sorted(found, key=len, reverse=True)))
    pattern = re.compile(rf"(?:[^\s'\"(]*/)?(?:{longest_first})(?::\d+)?")  # With its folder and its line.
    anonymous: Report = _changed(report, lambda string: pattern.sub(_IN_ITS_PLACE, string))
    return anonymous


def _cut_short(private: set[str], whole: str) -> Iterator[str]:
    """The starts of those that a shortened message ends in."""
    by_start: dict[str, list[str]] = {}
    for each in private:
        by_start.setdefault(each[:_LEAST_CUT_CHARACTERS], []).append(each)
    for line in re.findall(f".*?{_CUT}", whole):
        for start in range(len(line) - _LEAST_CUT_CHARACTERS):
            tail = line[start:-1]
            if any(each.startswith(tail) for each in by_start.get(tail[:_LEAST_CUT_CHARACTERS], ())):
                yield tail + _CUT


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(part)


def _changed(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, tuple | list):
        return type(value)(_changed(part, change) for part in value)
    if isinstance(value, dict):
        return {key: _changed(part, change) for key, part in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: _changed(getattr(value, field.name), change) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **parts)
    return value
