"""Tell what kind of source a location is, and open it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelport.backends.paddle.files import find_paddle_files
from modelport.core.errors import InputError, require
from modelport.core.model import Model
from modelport.core.request import SourceRef
from modelport.core.table import SourceKind, records
from modelport.sources.frameworks import TITLES, framework_of, is_estimator, parts_of
from modelport.sources.live import Live
from modelport.sources.model_file import RECEIVER, ModelFile
from modelport.sources.source import Context, Source

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_OTHER_FOLDERS = "Name a model file, a SavedModel, a Paddle model or a Hugging Face folder."


def is_saved_model(path: Path) -> bool:
    return any((path / name).is_file() for name in _SAVED_MODEL_FILES)


def split_function(location: str) -> tuple[Path, str]:
    """`model.py:build` is the function `build` of `model.py`."""
    match = re.fullmatch(r"(.*\.py):(\w+)", location, re.IGNORECASE)
    return (Path(match[1]), match[2]) if match else (Path(location), "get_model")


def check_location(location: str) -> None:
    """Refuse what cannot be a source, before any worker starts."""
    if location.startswith("hf:"):
        return
    path, _ = split_function(location)
    if not (path / "config.json").is_file() and find_paddle_files(path):
        return
    if not path.exists():
        hub = f" For a Hugging Face model, write hf:{location}." if re.fullmatch(r"[\w-]+/[\w-]+", location) else ""
        raise InputError(f"{path} does not exist. Check the path of the model.{hub}")
    if path.is_dir():
        if not is_saved_model(path) and not (path / "config.json").is_file():
            inner = max(filter(is_saved_model, path.iterdir()), default=None)
            raise InputError(
                f"{path} is a folder without config.json or saved_model.pb. "
                + (f"Name the SavedModel in it, {inner}." if inner else _OTHER_FOLDERS)
            )
    elif path.name in _SAVED_MODEL_FILES:
        raise InputError(f"{path} is only a part of a SavedModel. Name its folder, {path.parent}.")
    elif path.suffix.lower() != ".py":
        _kind_of(path)


def open_source(ref: SourceRef, live: Live, threads: int, borrowed: bool) -> Source:
    context = Context(ref.entries, threads, borrowed and ref.location is None)
    if ref.location is None:
        return _open_object(live.model, type(live.model).__name__, context)
    path, function = split_function(ref.location)
    if path.suffix.lower() == ".py" and not ref.location.startswith("hf:"):
        return _open_model_file(ModelFile(path, function), ref.flags, live.params, context)
    if ref.flags or live.params:
        raise InputError(f"Unknown option {[*ref.flags, *live.params][0]}. Only a model file (.py) adds its own.")
    if not ref.location.startswith("hf:") and is_saved_model(path):
        require("tensorflow", "tensorflow", "A SavedModel")
        from modelport.backends.tensorflow.source.savedmodel import open_saved_model

        return open_saved_model(path, context)
    if (
        not ref.location.startswith("hf:")
        and not (path / "config.json").is_file()
        and (files := find_paddle_files(path))
    ):
        from modelport.backends.paddle.saved_source import open_saved

        return open_saved(files, context)
    if ref.location.startswith("hf:") or path.is_dir():
        require("torch", "hf", "A Hugging Face model")
        require("transformers", "hf", "A Hugging Face model")
        from modelport.backends.huggingface.source import open_pretrained

        return open_pretrained(ref.location.removeprefix("hf:"), context)
    kind = _kind_of(path)
    for need in kind.needs:
        require(need.module, need.extra, f"Reading {path.name}")
    source: Source = kind.load()(path, context)
    return source


def _kind_of(path: Path) -> SourceKind:
    kinds = records(SourceKind).values()
    for kind in kinds:
        if path.suffix.lower() in kind.suffixes:
            return kind
    suffixes = ", ".join(suffix for kind in kinds for suffix in kind.suffixes)
    raise InputError(
        f"{path} is not a kind of model that modelport reads. "
        f"Use .py, {suffixes}, .pdmodel, a SavedModel or hf:ORG/NAME."
    )


def _open_model_file(file: ModelFile, flags: tuple[str, ...], params: Mapping[str, Any], context: Context) -> Source:
    values = file.parse(flags, params)
    model = file.call(file.function, values)
    if is_estimator(model) and file.has(RECEIVER):
        from modelport.backends.tensorflow.source.estimator import open_estimator

        source = open_estimator(model, file.call(RECEIVER, values), file.path.name, context)
    else:
        source = _open_object(model, file.path.name, context)
    if file.has("get_samples"):
        source.samples = lambda: file.samples(values)
    if file.has("get_metric"):
        source.metric = file.call("get_metric", values)
    return source


def _open_object(model: Any, name: str, context: Context) -> Source:
    parts = parts_of(model)
    for part in parts:
        if is_estimator(part):
            raise InputError(
                f"An Estimator does not state its inputs. Give a model file with get_model() and {RECEIVER}()."
            )
        if framework_of(part) is None:
            raise InputError(
                f"The model is a {type(part).__name__}. Give a torch.nn.Module, a Keras model, a tf.Module, a "
                "tf.function, a paddle.nn.Layer, or a modelport.Model whose entries are those or their methods."
            )
    frameworks = set(map(framework_of, parts))
    if len(frameworks) > 1:
        names = " and ".join(sorted(TITLES[str(each)] for each in frameworks))
        raise InputError(f"The modelport.Model mixes {names} entries. Make a bundle for each.")
    if frameworks == {"paddle"}:
        from modelport.backends.paddle.layer_source import open_layer

        return _with_state(open_layer(model, name, context), model)
    if frameworks == {"tensorflow"}:
        from modelport.backends.tensorflow.source.model import open_model

        return _with_state(open_model(model, name, context), model)
    from modelport.backends.torch.source.module import open_module

    return _with_state(open_module(model, name, context), model)


def _with_state(source: Source, model: Any) -> Source:
    for entry, pairs in model.state.items() if isinstance(model, Model) else ():
        if entry not in model.entries or not isinstance(pairs, Mapping):
            raise InputError(
                f'The model\'s state names "{entry}". Write it as {{entry: {{output: input}}}}; '
                f"the entries are {', '.join(model.entries)}."
            )
        source.state[entry] = dict(pairs)
    return source
