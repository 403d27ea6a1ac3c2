"""A SavedModel as the source. Each of its signatures is an entry."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf

from modelport.backends.tensorflow.source.entry import NamedEntry, is_numeric
from modelport.build.sources.parts import check_name
from modelport.build.sources.source import Context, Source
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.engines.tensorflow.call import ON_CPU


def open_saved_model(path: Path, context: Context) -> Source:
    source = open_signatures(load_saved_model(path), path.resolve().name, context)
    for entry in source.entries.values():
        assert isinstance(entry, NamedEntry)
        entry.origin = path
    return source


def load_saved_model(path: Path) -> Any:
    """On the CPU, so that the GPU's memory is left for building engines."""
    try:
        with tf.device(ON_CPU):
            return _load_for_serving(path)
    except Exception as error:
        raise InputError(
            f"TensorFlow cannot load {path}: {first_line(error, 200).rstrip('.')}. "
            "Check that the folder is whole, with its variables."
        ) from error


def _load_for_serving(path: Path) -> Any:
    try:
        return tf.saved_model.load(str(path))
    except ValueError as error:
        if "tags" not in str(error):
            raise
        return tf.saved_model.load(str(path), [tf.saved_model.SERVING])  # It holds graphs for training too.


def open_signatures(loaded: Any, name: str, context: Context) -> Source:
    signatures = sorted(loaded.signatures, key=lambda key: (key != "serving_default", key))
    if not signatures:
        raise InputError(
            f"{name} has no signatures. Save it with signatures=..., or return its function from get_model()."
        )
    source, refusals = Source(name, {}), []
    # Beside a signature of numbers, one of text mostly parses records for it, which no other runtime can.
    numeric = [
        key for key in signatures if all(is_numeric(each.dtype) for each in _inputs_of(loaded.signatures[key]).values())
    ]
    for key in context.entries or signatures:
        if numeric and not context.entries and key not in numeric:
            refusals.append(f'The signature "{key}" is left out. It takes text, so pick it with --entry to convert it.')
            continue
        if key not in signatures:
            raise InputError(f'{name} has no signature "{key}". It has {", ".join(signatures)}.')
        try:
            check_name("signature", key)
            source.entries[key] = signature_entry(loaded.signatures[key], loaded, source, context.borrowed)
        except InputError as error:
            if context.entries:
                raise
            refusals.append(f'The signature "{key}" is left out. {error}')
    if not source.entries:
        raise InputError("\n  ".join([f"{name} has no signature that can be converted.", *refusals]))
    source.warnings += refusals
    return source


def signature_entry(function: Any, root: Any, source: Source, borrowed: bool) -> NamedEntry:
    """The file keeps inputs and outputs in no order, so they are sorted."""
    specs, results = _inputs_of(function), function.structured_outputs
    if not specs:
        raise InputError("It has no inputs.")
    call = function
    if isinstance(results, dict):
        kept = [name for name in _in_order(results) if is_numeric(results[name].dtype)]
        if not kept:
            raise InputError("It has no numeric output.")
        source.warnings += [f'The output "{name}" is text, and is left out.' for name in results if name not in kept]

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def call(**inputs: Any) -> dict[str, Any]:
            outputs = function(**inputs)
            return {name: outputs[name] for name in kept}

    return NamedEntry(call, root, {name: specs[name] for name in _in_order(specs)}, lambda flat: ([], flat), borrowed)


def _inputs_of(function: Any) -> dict[str, Any]:
    return dict(function.structured_input_signature[1])


def _in_order(names: Iterable[str]) -> list[str]:
    """With output_10 after output_9."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(10), name))
