"""The files that an ONNX model names as external data, read from its wire format.

The onnx package would copy every weight to say the same, and takes longer to import than a small model to load.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from pathlib import Path

from modelport.runtime.engines.kv_cache_names import cached_path, paged_path

# For each message, the numbers of the fields through which it can hold a tensor.
_PARTS: dict[str, dict[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "pair"},
}
_KEY = b"location"
_FIXED_SIZES = {1: 8, 5: 4}


def external_locations(path: Path) -> set[str]:
    """Raises ValueError for a file that might name some, and is not a protobuf message."""
    if not path.stat().st_size:
        return set()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        found: set[str] = set()
        pending = [("model", 0, len(data))] if data.find(_KEY) >= 0 else []
        while pending:
            kind, start, end = pending.pop()
            if kind == "pair":
                pair = {number: data[first:last] for number, first, last in _fields(data, start, end)}
                if pair.get(1) == _KEY:
                    found.add(pair.get(2, b"").decode(errors="surrogateescape"))
            elif kind != "node" or data.find(_KEY, start, end) >= 0:
                parts = _PARTS[kind]
                pending += [(parts[n], first, last) for n, first, last in _fields(data, start, end) if n in parts]
        return found


def _fields(data: mmap.mmap, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each field that has a length."""
    while at < end:
        tag, at = _varint(data, at, end)
        number, kind = (tag & 0xFFFFFFFF) >> 3, tag & 7  # Protobuf's own parser drops a tag's higher bits.
        if kind == 0:
            _, at = _varint(data, at, end)
        elif kind == 2:
            size, start = _varint(data, at, end)
            at = start + size
            if at <= end:
                yield number, start, at
        elif kind in _FIXED_SIZES:
            at += _FIXED_SIZES[kind]
        else:
            raise ValueError(f"a field at byte {at} has an unknown type")
    if at > end:
        raise ValueError(f"a field runs past byte {end}")


def _varint(data: mmap.mmap, start: int, end: int) -> tuple[int, int]:
    value = 0
    for at in range(start, min(end, start + 10)):
        value |= (data[at] & 0x7F) << 7 * (at - start)
        if data[at] < 0x80:
            return value, at + 1
    raise ValueError(f"the number at byte {start} does not end")


def side_files(path: Path) -> list[str]:
    try:
        graphs = [path, *filter(Path.is_file, [cached_path(path), paged_path(path)])]
        return sorted({name.removeprefix("./") for graph in graphs for name in external_locations(graph)})
    except ValueError as error:
        raise ValueError(f"not an ONNX file: {error}") from None
