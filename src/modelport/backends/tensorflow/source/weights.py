"""Make sure that every worker holds the same TensorFlow model, and hash it for the cache."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from modelport.backends.tensorflow.kinds import is_keras
from modelport.backends.tensorflow.source.layers import held_by, holders_of
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.tensors import Array, npz_writer


def variables_of(root: Any) -> list[Any]:
    """Each tf.Variable once, in an order that is the same in every process."""
    found: dict[int, Any] = {}
    for holder in holders_of(root):
        if is_keras(holder):
            states = tf.nest.flatten(holder.states) if vars(holder).get("stateful") and hasattr(holder, "cell") else []
            held = [each for each in (*holder.variables, *states) if each is not None]
            parts = [each if isinstance(each, tf.Variable) else each.value for each in held]
        else:
            parts = [*held_by(holder), *getattr(holder, "variables", ())]
            parts += [each for function in getattr(holder, "signatures", {}).values() for each in function.variables]
        found |= {id(part): part for part in parts if isinstance(part, tf.Variable)}
    return list(found.values())


@contextlib.contextmanager
def restoring(variables: Sequence[Any]) -> Iterator[None]:
    """Undo what the block writes into these. TensorFlow copies a variable only if it is written."""
    values = [variable.read_value() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def keep_weights(variables: Sequence[Any], path: Path) -> None:
    """Save the weights to `path`; or, in a worker that was restarted, put the saved ones into `variables`."""
    if not path.exists():
        with npz_writer(path) as add:
            for number, variable in enumerate(variables):
                add({str(number): _as_bytes(variable)})
        return
    different = StepError("get_model() built a different network when it was called again. Seed its choices.")
    with np.load(path) as kept:
        if len(kept.files) != len(variables):
            raise different
        for number, variable in enumerate(variables):
            value = kept[str(number)].view(variable.dtype.as_numpy_dtype)
            if value.size != variable.shape.num_elements():
                raise different
            variable.assign(value.reshape(variable.shape))


def files_of(origin: Path) -> list[Path]:
    return sorted(filter(Path.is_file, origin.rglob("*"))) if origin.is_dir() else [origin]


def hash_files(files: Iterable[Path], text: str = "", variables: Iterable[Any] = ()) -> str:
    digest = hashlib.sha256(text.encode())
    for file in files:
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    for variable in variables:
        digest.update(f"{variable.dtype.name}{variable.shape}".encode())
        digest.update(_as_bytes(variable).data)
    return digest.hexdigest()


def _as_bytes(variable: Any) -> Array:
    """An .npy file cannot name bfloat16."""
    return np.ravel(variable.numpy()).view(np.uint8)
