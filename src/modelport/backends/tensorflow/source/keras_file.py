"""Keras's own files as sources: .keras and .h5, of Keras 3 or Keras 2. No code that a file holds is run."""

import builtins
import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf

from modelport.backends.tensorflow.source.entry import TensorFlowEntry
from modelport.backends.tensorflow.source.model import open_model
from modelport.build.sources.source import Context, Source
from modelport.runtime.core.errors import InputError, first_line, is_installed
from modelport.runtime.engines.tensorflow.call import ON_CPU

_OWN_LOADER = "write a model file whose get_model() loads it"
# What a file may have Keras import. Keras 2 would import any module that it names, and call what it finds there.
_TRUSTED_MODULES = ("keras", "tf_keras")


def open_keras(path: Path, context: Context) -> Source:
    source = open_model(_load(path), path.name, context)
    for entry in source.entries.values():
        assert isinstance(entry, TensorFlowEntry)
        entry.origin = path
    return source


def _load(path: Path) -> Any:
    config, version = _read_header(path)
    if code := next(_code_in(config), None):
        raise InputError(
            f"{path} holds Python code ({code}), which modelport does not run from a file. "
            f"If you trust it, {_OWN_LOADER}, with its custom objects or safe_mode=False."
        )
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    if version.startswith(("1.", "2.")) and is_installed("tf_keras"):
        import tf_keras as keras
    else:
        import keras
    try:
        with tempfile.TemporaryDirectory(prefix="modelport-") as folder, tf.device(ON_CPU):
            # Keras goes by the suffix, though its older versions wrote HDF5 under any name.
            link = Path(folder, "model.h5" if h5py.is_hdf5(path) else "model.keras")
            link.symlink_to(path.resolve())
            return keras.models.load_model(str(link), compile=False, safe_mode=True)
    except Exception as error:
        fix = f"If it has custom layers, {_OWN_LOADER} with them."
        if version[:1] < keras.__version__[:1] == "3":
            fix = f"Keras {version} wrote it: install tf-keras, at TensorFlow's version, with pip's --no-deps."
        raise InputError(f"Keras cannot load {path}: {first_line(error, 200).rstrip('.')}. {fix}") from error


def _read_header(path: Path) -> tuple[Any, str]:
    """The model's configuration, and the version of Keras that wrote it."""
    try:
        if not h5py.is_hdf5(path):
            with zipfile.ZipFile(path) as archive:
                version = json.loads(archive.read("metadata.json"))["keras_version"]
                return json.loads(archive.read("config.json")), str(version)
        with h5py.File(path, "r") as file:
            config, version = file.attrs.get("model_config"), file.attrs.get("keras_version", "")
        if config is not None:
            return json.loads(config), os.fsdecode(version)
    except (OSError, zipfile.BadZipFile, KeyError, ValueError, TypeError):
        raise InputError(f"{path} is truncated or not a file that Keras saved. Save or copy it again.") from None
    raise InputError(
        f"{path} has weights but no model. Write a model file whose get_model() builds the model and loads them."
    )


def _is_operator(name: str) -> bool:
    """Keras 2 makes a TFOpLambda only of an operator on tensors, yet would call any function, such as load_library."""
    from tensorflow.python.util import dispatch, tf_export

    writes_files = "write" in name.lower() or "save" in name.lower()
    return not writes_files and hasattr(tf_export.get_symbol_from_name(name), dispatch.FALLBACK_DISPATCH_ATTR)


def _code_in(config: Any) -> Iterator[str]:
    """Keras's safe mode does not cover .h5 files in every version, so the configuration is searched first."""
    if isinstance(config, dict):
        kind, module, settings = config.get("class_name"), config.get("module"), config.get("config")
        if kind in ("Lambda", "__lambda__", "TorchModuleWrapper", "TFSMLayer"):
            name = settings.get("name") if isinstance(settings, dict) else None
            yield f'the {kind} layer "{name}"' if name else "a lambda"
        elif kind == "TFOpLambda" and isinstance(settings, dict) and not _is_operator(str(settings.get("function"))):
            yield f"a call of {settings.get('function')}"
        elif kind and isinstance(module, str) and module.partition(".")[0] not in _TRUSTED_MODULES:
            name = settings if kind == "function" else kind
            if module != "builtins" or hasattr(builtins, str(name)):  # Keras files its own activations there.
                yield f"{name} from the module {module}"
    for part in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _code_in(part)
