"""What Python and the page send each other: the length of a JSON header, that header, and the tensors' bytes."""

import json
import math
import struct
from typing import Any

import numpy as np

from modelport.runtime.core.tensors import Tensors, dtype_name

_LENGTH = struct.Struct("<I")


def encode_message(fields: dict[str, Any], tensors: Tensors) -> bytes:
    described, data = [], []
    for name, array in tensors.items():
        described.append({"name": name, "type": dtype_name(array), "dims": array.shape})
        if array.dtype.kind == "U":
            described[-1] |= {"type": "string", "texts": array.ravel().tolist()}
        else:
            data.append(array.tobytes())
    header = json.dumps(fields | {"tensors": described}).encode()
    return b"".join([_LENGTH.pack(len(header)), header, *data])


def decode_message(message: bytes) -> tuple[dict[str, Any], Tensors]:
    offset = _LENGTH.size + _LENGTH.unpack_from(message)[0]
    fields, tensors = json.loads(message[_LENGTH.size : offset]), {}
    for each in fields.pop("tensors"):
        if each["type"] == "string":
            array = np.array(each["texts"], str)
        else:
            array = np.frombuffer(message, each["type"], math.prod(each["dims"]), offset).copy()
            offset += array.nbytes
        tensors[each["name"]] = array.reshape(each["dims"])
    return fields, tensors
