"""The KServe v2 HTTP protocol for tensors, with Triton's extension for binary data."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from modelport.runtime import VERSION
from modelport.runtime.core.admission import check_inputs
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import TensorSpec
from modelport.runtime.core.tensors import Array, Tensors, dtype_name
from modelport.runtime.server.bodies import parse
from modelport.runtime.server.limits import MOST_VALUES, Refused, ServerLimits, check_size
from modelport.runtime.server.names import TYPES, dims_of
from modelport.runtime.server.responses import in_slices, json_pieces, reply
from modelport.runtime.server.scheduler import Job
from modelport.runtime.server.tensor_calls import ServedEntry
from modelport.runtime.server.tensor_data import (
    MOST_LETTERS,
    NUMBER_BYTES,
    as_bytes,
    as_numbers,
    as_texts,
    in_chunks,
    lift_numbers,
)
from modelport.runtime.server.ticket import QUICK_BYTES, TICKET

_HEADER_LENGTH = "Inference-Header-Content-Length"
_BINARY = "application/octet-stream"
_DTYPES = {name: np.dtype(dtype).newbyteorder("<") for dtype, name in TYPES.items()}
_MOST_TENSORS = 1024
_JSON_BYTES = 24  # Of a number.
_WHOLE_BYTES = 1 << 20  # A shorter answer is sent in one piece.
_Size = Annotated[int, Field(ge=0, le=2**31)]


class TensorSettings(BaseModel):
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    classification: None = None  # Extensions that this server lacks are refused, and not ignored.
    shared_memory_region: None = None


class InputTensor(BaseModel):
    name: str
    shape: Annotated[list[_Size], Field(max_length=16, fail_fast=True)]
    datatype: str
    data: list[Any] | None = None
    lifted_data: _Size | None = None  # What lift_numbers leaves in the place of long data.
    parameters: TensorSettings = TensorSettings()


class WantedOutput(BaseModel):
    name: str
    parameters: TensorSettings = TensorSettings()


class InferBody(BaseModel):
    inputs: Annotated[list[InputTensor], Field(max_length=_MOST_TENSORS, fail_fast=True)]
    outputs: Annotated[list[WantedOutput], Field(max_length=_MOST_TENSORS, fail_fast=True)] | None = None
    parameters: dict[str, Any] = {}
    id: str | None = None


class TensorRoutes:
    def __init__(
        self, entries: dict[str, ServedEntry], limits: ServerLimits, note_size: Callable[[float], None]
    ) -> None:
        self._entries, self._limits, self._note_size = entries, limits, note_size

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
        ticket, signature, end = TICKET.get(), served.entry.signature, int(length)
        ticket.reserve(NUMBER_BYTES * end + len(body))
        header, lifted = await ticket.read(lambda: lift_numbers(body[:end]))
        asked = await parse(InferBody, header)
        if asked.parameters.get("sequence_id"):
            raise InputError("This server keeps no state. Send the state as inputs, and leave the sequence out.")
        if any(each.datatype == TYPES["str"] for each in asked.inputs):
            ticket.reserve(4 * len(asked.inputs) * min(MOST_LETTERS, len(body) ** 2))
        inputs = await ticket.read(lambda: _read_inputs(asked.inputs, lifted, memoryview(body)[end:]))
        lifted.clear()
        check_inputs(inputs, signature)
        wanted = asked.outputs or [WantedOutput(name=each) for each in signature.output_names]
        if unknown := {each.name for each in wanted} - set(signature.output_names):
            raise InputError(f'There is no output "{min(unknown)}". There are {", ".join(signature.output_names)}.')
        rows = signature.sizes(inputs).get("batch", 1)
        check_size(rows, self._limits.inputs, "rows")
        ticket.reserve((cost := served.cost(inputs)).memory)

        def run(requests: Sequence[Tensors]) -> list[Tensors]:
            self._note_size(sum(signature.sizes(each).get("batch", 1) for each in requests))
            return served.run(requests)

        key = (name, *(inputs[each].shape[1:] for each in signature.input_names)) if served.most_rows else None
        outputs = await ticket.submit(Job(ticket.account, run, inputs, cost.tokens, rows, key))
        head = {"model_name": name, "model_version": "1"} | ({} if asked.id is None else {"id": asked.id})
        return await _write_outputs(head, outputs, wanted, bool(asked.parameters.get("binary_data_output")))


def _describe(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": TYPES.get(spec.dtype, spec.dtype), "shape": dims_of(spec.shape)}


def _read_inputs(tensors: Sequence[InputTensor], lifted: Sequence[Array], binary: memoryview) -> Tensors:
    inputs = {}
    for tensor in tensors:
        if tensor.datatype not in _DTYPES or tensor.name in inputs:
            raise InputError(f'input "{tensor.name}" comes twice, or has no datatype of {", ".join(_DTYPES)}.')
        dtype, size = _DTYPES[tensor.datatype], tensor.parameters.binary_data_size
        if tensor.datatype == TYPES["str"]:
            values, binary = _read_texts(tensor, binary[: size or 0]), binary[size or 0 :]
        elif size is None:
            values = _read_numbers(tensor, lifted, dtype)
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
    if (texts := as_texts(tensor.data, binary, MOST_VALUES)) is None:
        raise InputError(
            f'input "{tensor.name}" needs at most {MOST_VALUES:,} texts in UTF-8, '
            f"of at most {MOST_LETTERS:,} letters when padded."
        )
    return texts


def _read_numbers(tensor: InputTensor, lifted: Sequence[Array], dtype: np.dtype[Any]) -> Array:
    is_lifted = tensor.lifted_data is not None and tensor.lifted_data < len(lifted)
    if (values := as_numbers(lifted[tensor.lifted_data or 0] if is_lifted else tensor.data, dtype)) is None:
        raise InputError(f'input "{tensor.name}" needs data that is an even list of {tensor.datatype} numbers.')
    return values


async def _write_outputs(
    head: dict[str, Any], outputs: Tensors, wanted: Sequence[WantedOutput], all_binary: bool
) -> Response:
    described, blocks = list[dict[str, Any]](), list[memoryview]()
    for each in {each.name: each for each in wanted}.values():
        array = outputs[each.name]
        if dtype_name(array) not in TYPES:
            raise InputError(
                f'output "{each.name}" is {array.dtype}, which this protocol has no type for. Leave it out.'
            )
        described.append({"name": each.name, "datatype": TYPES[dtype_name(array)], "shape": array.shape})
        if all_binary if each.parameters.binary_data is None else each.parameters.binary_data:
            blocks.append(as_bytes(array))
            described[-1]["parameters"] = {"binary_data_size": len(blocks[-1])}
        else:
            described[-1]["data"] = array.reshape(-1)
    answer = head | {"outputs": described}
    if not blocks:
        return reply(answer)
    ticket, numbers = TICKET.get(), sum(each["data"].size for each in described if "data" in each)
    ticket.reserve(_JSON_BYTES * numbers)  # The header's length comes first, so all of it has to be written.
    pieces = json_pieces(answer)
    header = [part async for part in in_slices(pieces)] if numbers > QUICK_BYTES else list(pieces)
    header_bytes, block_bytes = sum(map(len, header)), sum(map(len, blocks))
    headers = {_HEADER_LENGTH: str(header_bytes), "Content-Length": str(header_bytes + block_bytes)}
    if header_bytes + block_bytes <= _WHOLE_BYTES:
        return Response(b"".join([*header, *blocks]), 200, headers, _BINARY)
    return StreamingResponse(in_slices(itertools.chain(header, *map(in_chunks, blocks))), 200, headers, _BINARY)
