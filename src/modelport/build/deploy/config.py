"""A model's config.pbtxt, and the files of its initial state."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelport.build.deploy.batching import choose_batching
from modelport.build.deploy.pbtxt import Symbol, to_text
from modelport.build.deploy.served import EntryToServe, Served, ServedTensor
from modelport.runtime.bundle.golden import read_stored
from modelport.runtime.core.draws import SEED
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.server.names import TYPES

_OPEN_SEQUENCES = 64
_IDLE_MICROSECONDS = 60_000_000  # Triton's own default drops a sequence that pauses for a second.


@dataclass(frozen=True)
class Config:
    """`stamp`, the first line of `text`, is the same for two versions that one config can serve.

    `files` are those that it names, by their paths in the model's folder.
    """

    stamp: str
    text: str
    files: dict[str, bytes]
    max_batch_size: int
    keeps_state: bool
    notes: tuple[str, ...]


def make_config(name: str, subject: EntryToServe, served: Served, asked_batch: int | None) -> Config:
    state, notes = subject.entry.state, list(served.notes)
    no_state, form = served.no_state, subject.entry.form
    if SEED in served.inputs:
        notes.append(f'Send 0 as "{served.inputs[SEED].name}", so that the model draws its own noise.')
    for output, fed in form.written.items() if form else ():
        notes.append(f'The model writes into "{fed}". Triton gives the new values as "{served.outputs[output].name}".')
    if form and (lists := (*form.one_by_one, *form.packed)):
        how = "one item in each request" if form.one_by_one else "its items padded to one size, and their lengths"
        notes.append(f'Triton has no lists, so for "{lists[0]}" send {how}.')
    if not set(state.values()) < served.inputs.keys():
        no_state = no_state or "Triton needs an input that is not state, and every state input to be used"
    first = _initial_state(subject)
    if set(state.values()) - first.keys():
        no_state = no_state or "the bundle has no initial state"
    no_state = no_state or _why_it_cannot_start(served, first)
    if state and no_state:
        pairs = ", ".join(f'"{served.outputs[output].name}" as "{fed}"' for output, fed in state.items())
        notes.append(f"The client has to send back {pairs}: {no_state}.")
        state = {}
    batch, no_batching = choose_batching(subject, served, bool(state), asked_batch)
    if no_batching:
        notes.append(f"Requests are not batched: {no_batching}.")
    inputs = [tensor for key, tensor in served.inputs.items() if key not in state.values()]
    outputs = [tensor for key, tensor in served.outputs.items() if key not in state] or [*served.outputs.values()]
    message: dict[str, Any] = {
        "name": name,
        "backend": served.backend,
        "platform": served.platform,
        "max_batch_size": batch,
        "input": [_port(tensor, batch) for tensor in inputs],
        "output": [_port(tensor, batch) for tensor in outputs],
        # Left alone, Triton puts a model on the GPU, where one that was verified on a CPU computes differently.
        "instance_group": {"kind": Symbol("KIND_GPU" if subject.on_gpu else "KIND_CPU")},
        **served.settings,
    }
    files = dict(served.files)
    if state:
        message["sequence_batching"] = {
            "max_sequence_idle_microseconds": _IDLE_MICROSECONDS,
            "oldest": {"max_candidate_sequences": max(_OPEN_SEQUENCES, batch)},
            "state": [
                _state(served.inputs[fed], served.outputs[output], first[fed], batch, files)
                for output, fed in state.items()
            ],
        }
    elif batch:
        message["dynamic_batching"] = {}
    text = to_text(message)
    stamp = f"# modelport interface {hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return Config(stamp, f"{stamp}\n{text}", files, batch, bool(state), tuple(notes))


def _data_type(tensor: ServedTensor) -> Symbol:
    if tensor.dtype not in TYPES:
        raise InputError(f'"{tensor.name}" is {tensor.dtype}, which Triton has no type for. Return real numbers.')
    return Symbol("TYPE_STRING" if tensor.dtype == "str" else f"TYPE_{TYPES[tensor.dtype]}")


def _port(tensor: ServedTensor, batch: int) -> dict[str, Any]:
    dims = tensor.dims[bool(batch) :]
    if 0 in dims:
        raise InputError(f'"{tensor.name}" is always empty, which Triton does not allow. Drop it from the model.')
    return {
        "name": tensor.name,
        "data_type": _data_type(tensor),
        "dims": dims or (1,),
        "reshape": None if dims else {"shape": ()},
        "is_shape_tensor": tensor.decides_shapes or None,
    }


def _initial_state(subject: EntryToServe) -> Tensors:
    """Without a file, zeros of the least size."""
    entry, axes = subject.entry, subject.entry.signature.axes
    given = read_stored(subject.bundle, entry.initial_state).inputs if entry.initial_state else {}
    return {
        spec.name: given[spec.name]
        if spec.name in given
        else np.zeros([axes[size].min if isinstance(size, str) else size for size in spec.shape], spec.dtype)
        for spec in entry.signature.inputs
        if spec.name in entry.state.values() and (spec.name in given or not entry.initial_state)
    }


def _why_it_cannot_start(served: Served, first: Tensors) -> str | None:
    """At a sequence's first request, Triton gives every -1 axis of a state the size 1, whatever the config says."""
    for name, array in first.items():
        if any(wanted == -1 and size != 1 for wanted, size in zip(served.inputs[name].dims, array.shape, strict=False)):
            return f'"{name}" starts with shape {list(array.shape)}, but Triton starts every dynamic axis at 1'
    return None


def _state(
    fed: ServedTensor, output: ServedTensor, first: Array, batch: int, files: dict[str, bytes]
) -> dict[str, Any]:
    """Adds to `files` what the initial state needs."""
    first = np.atleast_1d(first)
    sizes = zip(fed.dims, first.shape, strict=False)
    if first.ndim != len(fed.dims) or any(wanted not in (-1, got) for wanted, got in sizes):
        raise InputError(f'The initial state of "{fed.name}" has shape {list(first.shape)}, not {list(fed.dims)}.')
    first = (first[0] if batch else first).astype(np.dtype(fed.dtype).newbyteorder("<"))
    start: dict[str, Any] = {"name": "initial", "data_type": _data_type(fed), "dims": first.shape}
    if first.any():
        # Named by its content, so that another initial state makes another config.
        start["data_file"] = f"{hashlib.sha256(first.tobytes()).hexdigest()[:16]}.bin"
        files[f"initial_state/{start['data_file']}"] = first.tobytes()
    else:
        start["zero_data"] = True
    return {
        "input_name": fed.name,
        "output_name": output.name,
        "data_type": _data_type(fed),
        "dims": fed.dims[bool(batch) :],
        "initial_state": start,
    }
