"""Named arrays, and the files that carry them between processes and in bundles."""

import contextlib
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Tensors: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class Case:
    """One call: its inputs, and the outputs expected, in the signature's order.

    A golden vector also has the `tolerances` of its outputs, as exponents of two that broadcast against them.
    """

    inputs: Tensors
    outputs: Tensors = field(default_factory=dict)
    tolerances: Tensors = field(default_factory=dict)


@contextlib.contextmanager
def npz_writer(path: Path, compress: bool = False) -> Iterator[Callable[[Tensors], None]]:
    """Yields a function that adds tensors. np.savez wants all at once, and as keywords, so none may be named "file"."""
    with zipfile.ZipFile(path, "w") as archive:

        def add(tensors: Tensors) -> None:
            for name, value in tensors.items():
                array = np.asarray(value)
                archive.compression = zipfile.ZIP_DEFLATED if compress and _shrinks(array) else zipfile.ZIP_STORED
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)

        yield add


def _shrinks(array: Array) -> bool:
    """Whether compression pays. Floats that are not mostly zeros lose a few percent, at a second for every 20 MB."""
    return not is_float(array) or 2 * int(np.count_nonzero(array)) < array.size


def write_case(path: Path, case: Case, compress: bool = False) -> None:
    with npz_writer(path, compress) as add:
        add({f"in/{name}": array for name, array in case.inputs.items()})
        add({f"out/{name}": array for name, array in case.outputs.items()})
        add({f"tolerance/{name}": array for name, array in case.tolerances.items()})


def read_case(path: Path) -> Case:
    with np.load(path, allow_pickle=False) as data:
        groups = ("in/", "out/", "tolerance/")
        return Case(*({k.removeprefix(group): data[k] for k in data.files if k.startswith(group)} for group in groups))


def as_array(value: Any) -> Array:
    """An array from any library's tensor. Text becomes NumPy's own strings, which can be saved without a pickle."""
    value = value.detach() if hasattr(value, "detach") else value
    array = np.asarray(value.cpu() if getattr(value, "is_cuda", False) else value)
    if array.dtype.kind not in "OST" or not all(isinstance(item, str | bytes) for item in array.flat):
        return array
    texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    return np.array(texts, str).reshape(array.shape)


def outline_of(tensor: Any, value: float = 0) -> Array:
    """An array with a torch tensor's shape and dtype, which holds one value and so takes no memory."""
    return np.broadcast_to(np.array(value, str(tensor.dtype).removeprefix("torch.")), tuple(tensor.shape))


def dtype_name(array: Array) -> str:
    """The dtype's name without a string's width, which NumPy's own name includes."""
    return "str" if array.dtype.kind == "U" else array.dtype.name


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fc"


def count_elements(tensors: Tensors) -> int:
    return sum(array.size for array in tensors.values())


def describe_shapes(tensors: Tensors) -> str:
    return ", ".join(f"{name}{list(array.shape)}" for name, array in tensors.items())
