"""NumPy's .npy and .npz files."""

import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.media.decoding import check_size, damaged, decoding

MAX_ARRAYS = 10_000
_WHAT = "a NumPy file"


def read_arrays(path: Path) -> Array | Tensors:
    with decoding(path, _WHAT), path.open("rb") as file:
        if file.read(2) != b"PK":
            return _read_array(file, path.stat().st_size, path, "the array")
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if not members:
                raise InputError(f"{path} holds no arrays. Save each input by name: np.savez(path, x=x).")
            if len(members) > MAX_ARRAYS:
                raise InputError(f"{path} is over the limit of {MAX_ARRAYS:,} arrays. Save one call in each file.")
            check_size(path, sum(member.file_size for member in members))
            tensors = {}
            for member in members:
                name = member.filename.removesuffix(".npy")
                with archive.open(member) as content:
                    tensors[name] = _read_array(content, member.file_size, path, f'"{name}"')
            return tensors


def _read_array(file: IO[bytes], size: int, path: Path, name: str) -> Array:
    # The header is judged first, since NumPy allocates whatever it claims.
    file.seek(0)
    is_old = np.lib.format.read_magic(file) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0)(file)
    if dtype.kind not in "biufcU":
        content = "Python objects, which are never unpickled" if dtype.hasobject else f"{dtype}, not numbers"
        raise InputError(f"{path}: {name} holds {content}. Save each input as a numeric array: np.savez(path, x=x).")
    needed, present = math.prod(shape) * dtype.itemsize, size - file.tell()
    if needed > present:
        raise damaged(path, _WHAT, f"{name} has {present:,} of its {needed:,} bytes")
    check_size(path, needed)
    file.seek(0)
    array: Array = np.lib.format.read_array(file, allow_pickle=False)
    return array.astype(dtype.newbyteorder("="), order="C", copy=False)
