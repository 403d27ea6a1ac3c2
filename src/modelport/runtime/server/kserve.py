"""The KServe v2 HTTP protocol for tensors, with Triton's extension for binary data."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from modelport.runtime import VERSION
from modelport.runtime.core.admission import check_inputs
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.nesting import leaves
from modelport.runtime.core.signature import TensorSpec
from modelport.runtime.core.tensors import Array, Tensors, as_array, dtype_name
from modelport.runtime.model.entries import LoadedEntry
from modelport.runtime.server.batcher import Batcher, Waiting
from modelport.runtime.server.bodies import parse, reply
from modelport.runtime.server.limits import Refused, ServerLimits, check_size
from modelport.runtime.server.names import TYPES, dims_of
from modelport.runtime.tasks.plain import json_bytes

_HEADER_LENGTH = "Inference-Header-Content-Length"
_DTYPES = {name: np.dtype(dtype).newbyteorder("<") for dtype, name in TYPES.items()}
_MOST_LETTERS = 1 << 24
_Size = Annotated[int, Field(ge=0, le=2**31)]


class TensorSettings(BaseModel):
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    classification: None = None  # Extensions that this server lacks are refused, and not ignored.
    shared_memory_region: None = None


class InputTensor(BaseModel):
    name: str
    shape: Annotated[list[_Size], Field(max_length=16)]
    datatype: str
    data: list[Any] | None = None
    parameters: TensorSettings = TensorSettings()


class WantedOutput(BaseModel):
    name: str
    parameters: TensorSettings = TensorSettings()


class InferBody(BaseModel):
    inputs: list[InputTensor]
    outputs: list[WantedOutput] | None = None
    parameters: dict[str, Any] = {}
    id: str | None = None


@dataclass(frozen=True)
class ServedEntry:
    """Requests may be joined along the first axis, up to `most_rows`, if that is more than 0."""

    entry: LoadedEntry
    most_rows: int


class TensorRoutes:
    def __init__(self, entries: dict[str, ServedEntry], batcher: Batcher, limits: ServerLimits) -> None:
        self._entries, self._batcher, self._limits = entries, batcher, limits

    def _named(self, request: Request) -> tuple[str, ServedEntry]:
        name, version = request.path_params["name"], request.path_params.get("version", "1")
        if name not in self._entries or version != "1":
            raise Refused(404, f"There is no such model here. There is version 1 of {', '.join(self._entries)}.")
        return name, self._entries[name]

    async def server(self, request: Request, body: bytes) -> Response:
        return reply({"name": "modelport", "version": VERSION, "extensions": ["binary_tensor_data"]})

    async def ready(self, request: Request, body: bytes) -> Response:
        return reply({"name": self._named(request)[0], "ready": True})

    async def metadata(self, request: Request, body: bytes) -> Response:
        name, served = self._named(request)
        signature = served.entry.signature
        ports = {"inputs": list(map(_describe, signature.inputs)), "outputs": list(map(_describe, signature.outputs))}
        return reply({"name": name, "versions": ["1"], "platform": "modelport"} | ports)

    async def infer(self, request: Request, body: bytes) -> Response:
        name, served = self._named(request)
        length = request.headers.get(_HEADER_LENGTH, str(len(body)))
        if not (length.isascii() and length.isdigit() and len(length) < 12 and int(length) <= len(body)):
            raise InputError(f"{_HEADER_LENGTH} must be a number of bytes that the body has.")
        asked, signature = parse(InferBody, body[: int(length)]), served.entry.signature
        if asked.parameters.get("sequence_id"):
            raise InputError("This server keeps no state. Send the state as inputs, and leave the sequence out.")
        inputs = _read_inputs(asked.inputs, memoryview(body)[int(length) :])
        check_inputs(inputs, signature)
        wanted = asked.outputs or [WantedOutput(name=each) for each in signature.output_names]
        if unknown := {each.name for each in wanted} - set(signature.output_names):
            raise InputError(f'There is no output "{min(unknown)}". There are {", ".join(signature.output_names)}.')
        rows = signature.sizes(inputs).get("batch", 1)
        check_size(rows, self._limits.inputs, "rows")
        key = (name, *(inputs[each].shape[1:] for each in signature.input_names)) if served.most_rows else None
        outputs = await self._batcher.submit(Waiting(functools.partial(_run, served), key, inputs, rows))
        head = {"model_name": name, "model_version": "1"} | ({} if asked.id is None else {"id": asked.id})
        return _write_outputs(head, outputs, wanted, bool(asked.parameters.get("binary_data_output")))


def _describe(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": TYPES.get(spec.dtype, spec.dtype), "shape": dims_of(spec.shape)}


def _read_inputs(tensors: Sequence[InputTensor], binary: memoryview) -> Tensors:
    inputs = {}
    for tensor in tensors:
        if tensor.datatype not in _DTYPES or tensor.name in inputs:
            raise InputError(f'input "{tensor.name}" comes twice, or has no datatype of {", ".join(_DTYPES)}.')
        dtype, size = _DTYPES[tensor.datatype], tensor.parameters.binary_data_size
        if tensor.datatype == TYPES["str"]:
            values, binary = _read_texts(tensor, binary[: size or 0]), binary[size or 0 :]
        elif size is None:
            values = _from_numbers(tensor, dtype)
        elif size > len(binary) or size % dtype.itemsize:
            raise InputError(
                f'input "{tensor.name}" has a binary_data_size that does not fit the body or its datatype.'
            )
        else:
            # A copy is aligned, and the header's length may be odd.
            values, binary = np.frombuffer(binary[:size], dtype).copy(), binary[size:]
        if values.size != math.prod(tensor.shape) or math.prod(filter(None, tensor.shape)) > 2**40:
            raise InputError(f'input "{tensor.name}" has {values.size} values, which is not its shape, {tensor.shape}.')
        inputs[tensor.name] = values.reshape(tensor.shape)
    return inputs


def _read_texts(tensor: InputTensor, binary: memoryview) -> Array:
    """In binary, each text follows its length in four bytes."""
    texts: list[Any] = [leaf for _, leaf in leaves(tensor.data, "")]
    while binary:
        end = 4 + int.from_bytes(binary[:4], "little")
        texts.append(bytes(binary[4:end]) if end <= len(binary) else None)
        binary = binary[end:]
    problem = InputError(
        f'input "{tensor.name}" needs texts in UTF-8, of at most {_MOST_LETTERS:,} letters when padded.'
    )
    if not all(isinstance(text, str | bytes) for text in texts):
        raise problem
    if len(texts) * max(map(len, texts), default=0) > _MOST_LETTERS:  # NumPy pads each to the longest.
        raise problem
    try:
        return as_array(np.array(texts, object))
    except UnicodeDecodeError:
        raise problem from None


def _as_bytes(array: Array) -> bytes:
    if array.dtype.kind != "U":
        return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    texts = [text.encode() for text in array.ravel().tolist()]
    return b"".join(len(text).to_bytes(4, "little") + text for text in texts)


def _from_numbers(tensor: InputTensor, dtype: np.dtype[Any]) -> Array:
    """A fraction or a number out of range is refused, and never cut to fit."""
    try:
        given = np.array(tensor.data)
        with np.errstate(all="raise", under="ignore"):
            values = given.astype(dtype) if given.dtype.kind in "biuf" else None
    except (ValueError, ArithmeticError):
        values = None
    if values is None or (dtype.kind != "f" and not np.array_equal(values, given)):
        raise InputError(f'input "{tensor.name}" needs data that is an even list of {tensor.datatype} numbers.')
    return values


def _run(served: ServedEntry, requests: Sequence[Tensors]) -> list[Tensors]:
    if len(requests) == 1:
        return [served.entry(**requests[0])]
    ends = np.cumsum([len(next(iter(inputs.values()))) for inputs in requests])
    if ends[-1] > served.most_rows:
        return [*_run(served, requests[: len(requests) // 2]), *_run(served, requests[len(requests) // 2 :])]
    outputs = served.entry(**{name: np.concatenate([inputs[name] for inputs in requests]) for name in requests[0]})
    parts = zip(*(np.split(array, ends[:-1]) for array in outputs.values()), strict=True)
    return [dict(zip(outputs, arrays, strict=True)) for arrays in parts]


def _write_outputs(
    head: dict[str, Any], outputs: Tensors, wanted: Sequence[WantedOutput], all_binary: bool
) -> Response:
    described, blocks = list[dict[str, Any]](), list[bytes]()
    for each in {each.name: each for each in wanted}.values():
        array = outputs[each.name]
        if dtype_name(array) not in TYPES:
            raise InputError(
                f'output "{each.name}" is {array.dtype}, which this protocol has no type for. Leave it out.'
            )
        described.append({"name": each.name, "datatype": TYPES[dtype_name(array)], "shape": array.shape})
        if all_binary if each.parameters.binary_data is None else each.parameters.binary_data:
            blocks.append(_as_bytes(array))
            described[-1]["parameters"] = {"binary_data_size": len(blocks[-1])}
        else:
            described[-1]["data"] = array.ravel().tolist() if array.dtype.kind == "U" else array.ravel()
    if not blocks:
        return reply(head | {"outputs": described})
    header = json_bytes(head | {"outputs": described})
    return Response(b"".join([header, *blocks]), 200, {_HEADER_LENGTH: str(len(header))}, "application/octet-stream")
