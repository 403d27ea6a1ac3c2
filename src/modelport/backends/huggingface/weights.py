"""Refuse a model that is not the one in its checkpoint: a head that was dropped, or weights that were made up."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from modelport.build.sources.source import SourceEntry
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Tensors

_NAMED = 4
_TRIED_APART = 8


def check_head(model: Any, named: str | None, unused: Collection[str], is_whole: bool) -> list[str]:
    """Gives warnings. `named` is the config's class, and `unused` the checkpoint's weights that were not loaded."""
    unused = [name for name in unused if not name.endswith("num_batches_tracked")]  # Only training reads it.
    loaded, weights = type(model).__name__, _some(sorted(unused))
    if named and hasattr(transformers, named):
        return [f"{loaded} does not use these weights of its checkpoint: {weights}."] * bool(unused)
    why = f"names the class {named}, which transformers lacks" if named else "names no class"
    has_head = bool(unused) or any(word in (named or "") for word in ("For", "Head"))
    if has_head and is_whole:
        raise InputError(
            f"The model's config {why}. It would load as a {loaded}, without its head{f' ({weights})' * bool(unused)}. "
            'Correct "architectures" in config.json, or build the model in a model file.'
        )
    return [f"The model's config {why}, so it was loaded as a {loaded}."] * bool(named)


def check_fresh_weights(model: Any, missing: Collection[str], entry: SourceEntry, inputs: Tensors) -> None:
    """Those that the checkpoint lacks were drawn at random. That is harmless only if no output depends on them."""
    tensors = model.state_dict()
    fresh = [name for name in sorted(missing) if name in tensors and tensors[name].is_floating_point()]
    if not fresh:
        return
    before = entry(inputs)

    def changed_by(names: Sequence[str]) -> list[str]:
        with _spoiled([tensors[name] for name in names]):
            try:
                after = entry(inputs)
            except Exception:
                return list(before)
        return [name for name in before if not np.array_equal(before[name], after[name], equal_nan=True)]

    if outputs := changed_by(fresh):
        reaching = [name for name in fresh if len(fresh) > _TRIED_APART or changed_by([name])]
        raise InputError(
            f'The checkpoint lacks {_some(reaching or fresh)}, so the output "{outputs[0]}" would come from random '
            f'weights. Check that "architectures" in config.json names the class that was trained, or export the part '
            "that you use, with --entry or in a model file."
        )


@contextlib.contextmanager
def _spoiled(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """In place, since the entries share the model's weights."""
    kept = [tensor.clone() for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.fill_(torch.nan)
        yield
    finally:
        for tensor, values in zip(tensors, kept, strict=True):
            tensor.copy_(values)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
