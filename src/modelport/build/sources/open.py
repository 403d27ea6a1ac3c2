"""Tell what kind of source a location is, and open it."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelport.build.core.model import Model
from modelport.build.core.request import SourceRef
from modelport.build.core.table import Framework, SourceKind, kind_of_file, records
from modelport.build.sources.frameworks import framework_of, parts_of
from modelport.build.sources.live import Live
from modelport.build.sources.model_file import ModelFile
from modelport.build.sources.source import Context, Source
from modelport.build.sources.task import add_task, add_tokenizer
from modelport.runtime.core.errors import InputError, require


def split_function(location: str) -> tuple[Path, str]:
    """`model.py:build` is the function `build` of `model.py`."""
    match = re.fullmatch(r"(.*\.py):(\w+)", location, re.IGNORECASE)
    return (Path(match[1]), match[2]) if match else (Path(location), "get_model")


def split_prefix(location: str) -> tuple[SourceKind | None, str]:
    """The kind of source that a prefix such as `hf:` stands for, and the rest."""
    for kind in records(SourceKind).values():
        if kind.prefix and location.startswith(kind.prefix):
            return kind, location.removeprefix(kind.prefix)
    return None, location


def check_location(location: str) -> None:
    """Refuse what cannot be a source, before any worker starts."""
    path, _ = split_function(location)
    is_model_file = path.suffix.lower() == ".py" and path.is_file()
    if not split_prefix(location)[0] and not is_model_file:
        _kind_of(path)


def open_source(ref: SourceRef, live: Live, threads: int, borrowed: bool) -> Source:
    source = _open_model(ref, live, threads, borrowed)
    if ref.tokenizer:
        add_tokenizer(source, ref.tokenizer)
    add_task(source, ref.task)
    return source


def _open_model(ref: SourceRef, live: Live, threads: int, borrowed: bool) -> Source:
    context = Context(ref.entries, threads, borrowed and ref.location is None, device=ref.device)
    if ref.location is None:
        return _open_object(live.model, type(live.model).__name__, context)
    prefixed, name = split_prefix(ref.location)
    path, function = split_function(ref.location)
    if path.suffix.lower() == ".py" and not prefixed:
        return _open_model_file(ModelFile(path, function), ref.flags, live.params, context)
    if ref.flags or live.params:
        raise InputError(f"Unknown option {[*ref.flags, *live.params][0]}. Only a model file (.py) adds its own.")
    kind = prefixed or _kind_of(path)
    for need in kind.needs:
        require(need.module, need.extra, f"A {kind.name}" if kind.markers or prefixed else f"Reading {path.name}")
    source: Source = kind.load()(name if prefixed else path, context)
    return source


def _kind_of(path: Path) -> SourceKind:
    kind = kind_of_file(SourceKind, path)
    if kind and (path.exists() or path.suffix.lower() not in kind.suffixes):  # A finder may take a common prefix.
        return kind
    raise InputError(_why_unknown(path))


def _why_unknown(path: Path) -> str:
    kinds = list(records(SourceKind).values())
    in_folders = [kind for kind in kinds if kind.markers]
    prefixed = [kind for kind in kinds if kind.prefix and kind.markers]
    if not path.exists():
        is_name = re.fullmatch(r"[\w-]+/[\w-]+", str(path))
        hints = [f" For a {kind.name}, write {kind.prefix}{path}." for kind in prefixed if is_name]
        return f"{path} does not exist. Check the path of the model.{''.join(hints)}"
    if path.is_dir():
        markers = " or ".join(sorted(kind.markers[0] for kind in in_folders))
        for kind in in_folders:
            if inner := max(filter(kind.is_marked, path.iterdir()), default=None):
                return f"{path} is a folder without {markers}. Name the {kind.name} in it, {inner}."
        others = " or ".join(f"a {kind.name}" for kind in kinds if kind.markers or kind.finder)
        return f"{path} is a folder without {markers}. Name a model file, or the folder of {others}."
    for kind in in_folders:
        if path.name in kind.markers:
            return f"{path} is only a part of a {kind.name}. Name its folder, {path.parent}."
    choices = [".py", *(suffix for kind in kinds if kind.is_read for suffix in kind.suffixes)]
    choices += [f"{kind.prefix}ORG/NAME" if kind.prefix else f"a {kind.name}" for kind in in_folders]
    return f"{path} is not a kind of model that modelport reads. Use {', '.join(choices[:-1])} or {choices[-1]}."


def _open_model_file(file: ModelFile, flags: tuple[str, ...], params: Mapping[str, Any], context: Context) -> Source:
    values = file.parse(flags, params, {"device": context.device} if context.device else {})
    context = dataclasses.replace(context, from_file=lambda name: file.call(name, values) if file.has(name) else None)
    source = _open_object(file.call(file.function, values), file.path.name, context)
    if file.has("get_samples"):
        source.samples = lambda: file.samples(values)
    source.metric, source.described_task = context.from_file("get_metric"), context.from_file("get_task")
    return source


def _open_object(model: Any, name: str, context: Context) -> Source:
    frameworks: set[Framework] = set()
    for part in parts_of(model):
        if (framework := framework_of(part)) is None:
            known = ", ".join(what for each in records(Framework).values() for what in each.takes)
            raise InputError(
                f"The model is a {type(part).__name__}. "
                f"Give {known}, or a modelport.Model whose entries are those or their methods."
            )
        frameworks.add(framework)
    if not frameworks:
        raise InputError("The modelport.Model has no entries. Give it at least one module.")
    if len(frameworks) > 1:
        names = " and ".join(sorted(each.title for each in frameworks))
        raise InputError(f"The modelport.Model mixes {names} entries. Make a bundle for each.")
    return _with_state(frameworks.pop().load()(model, name, context), model)


def _with_state(source: Source, model: Any) -> Source:
    for entry, pairs in model.state.items() if isinstance(model, Model) else ():
        if entry not in model.entries or not isinstance(pairs, Mapping):
            raise InputError(
                f'The model\'s state names "{entry}". Write it as {{entry: {{output: input}}}}; '
                f"the entries are {', '.join(model.entries)}."
            )
        source.state[entry] = dict(pairs)
    return source
