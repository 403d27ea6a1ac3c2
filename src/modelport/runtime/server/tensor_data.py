"""The data of tensors in the KServe v2 protocol: as JSON, and in Triton's binary form."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic_core import from_json

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.nesting import leaves
from modelport.runtime.core.tensors import Array, as_array

NUMBER_BYTES = 8  # For each byte of JSON: a digit and a comma become a number of 8 bytes, and then its copy.
MOST_LETTERS = 1 << 24
_DATA = re.compile(rb'"data"\s{0,64}:\s{0,64}(?=\[)')
_CHUNK = 1 << 16
_NO_BRACKETS = bytes.maketrans(b"[]", b"  ")


def lift_numbers(body: bytes) -> tuple[bytes, list[Array]]:
    """The JSON with an index in the place of each long list of numbers, and those lists, parsed in chunks."""
    pieces, arrays, done, place = list[bytes](), list[Array](), 0, 0
    while found := _DATA.search(body, place):
        check_wanted()
        start = place = found.end()
        quote = body.find(b'"', start)
        limit = len(body) if quote < 0 else quote
        brace = body.find(b"}", start, limit)
        end = body.rfind(b"]", start, limit if brace < 0 else brace) + 1
        if end - start > _CHUNK:
            pieces += [body[done : found.start()], b'"lifted_data":%d' % len(arrays)]
            arrays.append(_numbers(body, start, end))
            done = place = end
    return b"".join([*pieces, body[done:]]), arrays


def _numbers(body: bytes, start: int, end: int) -> Array:
    parts, depth = [], 0
    while start < end:
        check_wanted()
        comma = body.find(b",", start + _CHUNK, end)
        chunk = body[start : end if comma < 0 else comma]
        depth += chunk.count(b"[") - chunk.count(b"]")
        try:
            parts.append(np.array(from_json(b"[%b]" % chunk.translate(_NO_BRACKETS))))
        except ValueError:
            depth = -1
        if depth < 0 or not parts[-1].size or parts[-1].dtype.kind not in "biuf":
            break
        start += len(chunk) + 1
    if depth or start < end:
        raise InputError("The request is not valid: a tensor's data must be an even list of numbers.")
    return np.concatenate(parts)


def as_numbers(data: Any, dtype: np.dtype[Any]) -> Array | None:
    """None for a fraction or a number out of range, which are never cut to fit."""
    try:
        given = np.asarray(data)
        with np.errstate(all="raise", under="ignore"):
            values = given.astype(dtype) if given.dtype.kind in "biuf" else None
    except (ValueError, ArithmeticError):
        return None
    return None if values is None or (dtype.kind != "f" and not np.array_equal(values, given)) else values


def as_texts(data: Any, binary: memoryview, most: int) -> Array | None:
    """In binary, each text follows its length in four bytes. None unless they are at `most` so many, in UTF-8."""
    texts: list[Any] = [leaf for _, leaf in leaves(data, "")]
    while binary and len(texts) <= most:
        check_wanted()
        end = 4 + int.from_bytes(binary[:4], "little")
        texts.append(bytes(binary[4:end]) if end <= len(binary) else None)
        binary = binary[end:]
    if len(texts) > most or not all(isinstance(text, str | bytes) for text in texts):
        return None
    if len(texts) * max(map(len, texts), default=0) > MOST_LETTERS:  # NumPy pads each to the longest.
        return None
    try:
        return as_array(np.array(texts, object))
    except UnicodeDecodeError:
        return None


def as_bytes(array: Array) -> memoryview:
    if array.dtype.kind != "U":
        flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
        return flat.view(np.uint8).data
    texts = [text.encode() for text in array.ravel().tolist()]
    return memoryview(b"".join(len(text).to_bytes(4, "little") + text for text in texts))


def in_chunks(block: memoryview) -> Iterator[bytes]:
    return (bytes(block[start : start + 8 * _CHUNK]) for start in range(0, len(block), 8 * _CHUNK))
