"""Read a jobs file."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

import yaml
from pydantic import TypeAdapter, ValidationError

from modelport.build.api import Options
from modelport.build.samples.text_files import read_text
from modelport.runtime.core.errors import InputError

MAX_JOBS_BYTES = 4 << 20
MAX_JOBS = 10_000
MAX_NESTING = 32
MAX_VALUES = 1_000_000  # With every alias written out.

_NAMES = str | list[str]
_OWN: dict[str, Any] = {
    "name": str, "source": str, "output": str, "samples": str, "to": _NAMES, "objective": str, "command": str,
    "files": _NAMES, "python": str, "like": str,
}  # fmt: skip
_OPTIONS = {
    name: kind for name, kind in get_type_hints(Options).items() if name not in ("progress", "params", "verbose")
}
_KEYS = {name: TypeAdapter(kind) for name, kind in (_OPTIONS | _OWN).items()}
_NULL = "tag:yaml.org,2002:null"


@dataclass(frozen=True)
class BatchJob:
    """Paths are as written, relative to `folder`. With no `objective`, the job is an export.

    `params` are for the model file, and `files` are what else it reads.
    """

    name: str
    folder: Path
    source: str
    output: str
    samples: str | None
    to: str | list[str] | None
    objective: str | None
    params: dict[str, Any]
    files: tuple[str, ...]
    options: dict[str, Any]

    def path(self, written: str) -> Path:
        return Path(os.path.normpath(self.folder / os.path.expanduser(written)))  # noqa: PTH111 - Path's can raise


def read_jobs(path: Path) -> list[BatchJob]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the YAML file that lists the jobs.")
    if path.stat().st_size > MAX_JOBS_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_JOBS_BYTES >> 20} MiB. Split it.")
    try:
        jobs = _Reader(path).read()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = "Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else "Check its indentation and quotes."
        raise InputError(f"{path}:{mark.line + 1 if mark else 1} is not valid YAML: {error.problem}. {hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {str(error).splitlines()[0]}. Remove that character.") from None
    outputs: dict[Path, BatchJob] = {}
    for job in jobs:
        if (other := outputs.setdefault(Path(os.path.realpath(job.path(job.output))), job)) is not job:
            raise InputError(
                f'{path}: the jobs "{other.name}" and "{job.name}" both write {job.output}. Give each its own.'
            )
    for output, job in outputs.items():
        if outer := next((outputs[parent] for parent in output.parents if parent in outputs), None):
            raise InputError(
                f"{path}: the output {job.output} is inside the output {outer.output}. Put them side by side."
            )
    return jobs


class _Reader:
    """It works on YAML's nodes, which keep their line and their spelling: the name 007 is not the number 7."""

    def __init__(self, path: Path) -> None:
        self._path, self._text = path, read_text(path)
        self._loader = yaml.SafeLoader(self._text)

    def read(self) -> list[BatchJob]:
        self._check_size()
        root = self._loader.get_single_node()
        top: dict[str, Any] = self._mapping(root, "the file") if isinstance(root, yaml.MappingNode) else {"jobs": root}
        for key, node in top.items():
            if key not in ("jobs", "defaults") and not key.startswith((".", "x_")):  # Those hold anchors.
                raise self._error(node, f'"{key}" is unknown. The file has "jobs", and may have "defaults"')
        listed = top.get("jobs")
        if not isinstance(listed, yaml.SequenceNode) or not listed.value:
            raise InputError(
                f'{self._path} lists no jobs. Write "jobs:", and under it "- source: ..." with "output: ...".'
            )
        if len(listed.value) > MAX_JOBS:
            raise InputError(f"{self._path} is over the limit of {MAX_JOBS:,} jobs. Split it.")
        defaults = self._settings(top["defaults"], "defaults") if "defaults" in top else {}
        nodes = [node for node in listed.value if node.tag != _NULL]
        return [self._job(node, defaults, self._settings(node, "a job")) for node in nodes]

    def _check_size(self) -> None:
        """From the parser's events, before anything is built: aliases can make a small file mean a huge one."""
        total, sizes, opened = 0, dict[str, int](), list[tuple[str | None, int]]()
        for event in yaml.parse(self._text, yaml.SafeLoader):
            if isinstance(event, yaml.AliasEvent):
                if any(event.anchor == anchor for anchor, _ in opened):
                    raise InputError(f"{self._path}: the alias *{event.anchor} is inside its own anchor. Move it out.")
                total += sizes.get(str(event.anchor), 1)
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, total))
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = opened.pop()
                sizes[str(anchor)] = total - before + 1
            total += 1
            if len(opened) > MAX_NESTING or total > MAX_VALUES:
                limit = f"{MAX_NESTING} levels" if len(opened) > MAX_NESTING else f"{MAX_VALUES:,} values"
                raise InputError(f"{self._path} is over the limit of {limit}. Simplify it.")

    def _mapping(self, node: yaml.Node, what: str, spelt: bool = False) -> dict[str, yaml.Node]:
        """Unless they are kept as `spelt`, keys are in lower case and with underscores."""
        if node.tag == _NULL:
            return {}
        if not isinstance(node, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            raise self._error(node, f'{what} is not a mapping. Write it as "key: value" lines')
        own: dict[str, yaml.Node] = {}
        merged: dict[str, yaml.Node] = {}
        for key, value in node.value:
            name = key.value if spelt else re.sub("[- ]", "_", key.value.strip().lstrip("-").lower())
            if key.value == "<<":
                for part in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._mapping(part, "what << merges", spelt) | merged
            elif own.setdefault(name, value) is not value:
                raise self._error(key, f'"{key.value}" is given twice. Keep one, or start a new job with "- "')
        return merged | own

    def _settings(self, node: yaml.Node, what: str) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for key, value in self._mapping(node, what).items():
            if key == "params":
                settings[key] = {
                    name: self._typed(each) for name, each in self._mapping(value, key, spelt=True).items()
                }
            elif key not in _KEYS:
                near = difflib.get_close_matches(key, [*_KEYS, "params"], 1)
                fix = f'Did you mean "{near[0]}"?' if near else "A model file's parameters go under params."
                raise InputError(f'{self._path}:{value.start_mark.line + 1}: "{key}" is not a setting of a job. {fix}')
            else:
                try:
                    settings[key] = None if value.tag == _NULL else _KEYS[key].validate_python(self._spelt(value))
                except ValidationError as error:
                    raise self._error(value, f"{key}: {error.errors()[0]['msg']}") from None
        return settings

    def _spelt(self, node: yaml.Node) -> Any:
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise self._error(
                node, f"the tag {node.tag} is not read. Write plain values, with quotes round a leading !"
            )
        if isinstance(node, yaml.SequenceNode):
            return list(map(self._spelt, node.value))
        if isinstance(node, yaml.MappingNode):
            return {key: self._spelt(value) for key, value in self._mapping(node, "it", spelt=True).items()}
        if re.search("[\0\ud800-\udfff]", node.value):
            raise self._error(node, "it holds a character that no name or path can. Remove that escape")
        return node.value

    def _typed(self, node: yaml.Node) -> Any:
        """Numbers, booleans and null as YAML reads them. All else, dates too, stays text."""
        spelt = self._spelt(node)
        if isinstance(node, yaml.SequenceNode):
            return list(map(self._typed, node.value))
        if isinstance(node, yaml.MappingNode):
            return {key: self._typed(value) for key, value in self._mapping(node, "it", spelt=True).items()}
        if not node.tag.endswith((":int", ":float", ":bool", ":null")) or re.fullmatch(r"0\d+|.*:.*", spelt):
            return spelt
        try:
            return self._loader.construct_object(node)
        except (ValueError, LookupError):
            raise self._error(node, f'"{spelt[:40]}" is not what its tag says') from None

    def _job(self, node: yaml.Node, defaults: dict[str, Any], own: dict[str, Any]) -> BatchJob:
        settings = {key: value for key, value in (defaults | own).items() if value is not None and value != ""}
        for key in ("source", "output"):
            if key not in settings:
                raise self._error(node, f'this job has no {key}. Add "{key}: ..."')
        usual_command = "export" if "to" in settings and not settings.keys() & {"objective", "like"} else "optimize"
        command = settings.get("command", usual_command).lower()
        if command not in ("export", "optimize") or (command == "export" and "objective" in own):
            raise self._error(node, "its command is export, which has no objective, or optimize")
        files = settings.get("files", [])
        return BatchJob(
            settings.get("name") or settings["output"],
            self._path.absolute().parent,
            settings["source"],
            settings["output"],
            settings.get("samples"),
            settings.get("to", "onnx" if command == "export" else None),
            settings.get("objective", "" if "like" in settings else "latency").lower()
            if command == "optimize"
            else None,
            defaults.get("params", {}) | own.get("params", {}),
            (files,) if isinstance(files, str) else tuple(files),
            {key: value for key, value in settings.items() if key in _OPTIONS},
        )

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._path}:{node.start_mark.line + 1}: {problem}.")


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from texts_in(part)
