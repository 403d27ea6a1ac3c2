"""Packed sequences as padded ones with lengths, which is how ONNX's recurrent operators take them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from modelport.backends.torch.repairs.nodes import node, untraced

# ONNX's operator, and where it expects each of torch's gates.
_MODES = {
    "LSTM": ("LSTM", (0, 3, 1, 2)),
    "GRU": ("GRU", (1, 0, 2)),
    "RNN_TANH": ("RNN", (0,)),
    "RNN_RELU": ("RNN", (0,)),
}


@dataclass(frozen=True)
class Padded:
    """Stands in for a PackedSequence. `steps` is `[time, batch, features]`."""

    steps: Tensor
    lengths: Tensor


def pack(input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Padded:
    lengths = lengths if isinstance(lengths, Tensor) else torch.stack([torch.as_tensor(n) for n in lengths])
    return Padded(input.transpose(0, 1) if batch_first else input, lengths.long())


def unpack(
    sequence: Padded, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> tuple[Tensor, Tensor]:
    length: Any = sequence.lengths.max() if total_length is None else total_length
    time = torch.arange(length)
    steps = sequence.steps.index_select(0, time.clamp(max=sequence.steps.shape[0] - 1))
    steps = steps.masked_fill((time[:, None] >= sequence.lengths)[..., None], padding_value)
    return steps.transpose(0, 1) if batch_first else steps, sequence.lengths


def run_layers(module: nn.RNNBase, input: Padded, hx: Any = None) -> tuple[Padded, Any]:
    if module.proj_size:
        raise NotImplementedError("an LSTM with projections over packed sequences is not supported")
    op, order = _MODES[module.mode]
    sides, size = ["", "_reverse"][: 1 + module.bidirectional], module.hidden_size
    attributes: dict[str, Any] = {"hidden_size_i": size, "direction_s": "bidirectional" if sides[1:] else "forward"}
    if op == "GRU":
        attributes["linear_before_reset_i"] = 1
    if module.mode == "RNN_RELU":
        attributes["activations_s"] = ["Relu"] * len(sides)
    initial = [] if hx is None else list(hx) if op == "LSTM" else [hx]
    with untraced():
        packed, state = module(rnn.pack_padded_sequence(input.steps, input.lengths, enforce_sorted=False), hx)
        last = rnn.pad_packed_sequence(packed, total_length=len(input.steps))[0]
        last = last.unflatten(2, (len(sides), size)).transpose(1, 2)

    def weights(kind: str, layer: int) -> Tensor:
        gates = [getattr(module, f"{kind}_l{layer}{side}").detach().split(size) for side in sides]
        return torch.stack([torch.cat([side[gate] for gate in order]) for side in gates])

    steps, finals = input.steps, []
    for layer in range(module.num_layers):
        own = slice(layer * len(sides), (layer + 1) * len(sides))
        with untraced():
            bias = torch.cat((weights("bias_ih", layer), weights("bias_hh", layer)), 1) if module.bias else None
            matrices = [weights("weight_ih", layer), weights("weight_hh", layer), bias]
            # An inner layer's example values are never read, so the last layer's stand in for them.
            results = [last, *(each[own] for each in (state if op == "LSTM" else [state]))]
        inputs = [steps, *matrices, input.lengths.int(), *(each[own] for each in initial)]
        outputs, *final = node(op, inputs, results, fixed=(-1,), **attributes)
        steps = outputs.transpose(1, 2).reshape(outputs.shape[0], outputs.shape[2], len(sides) * size)
        finals.append(final)
    states = tuple(torch.cat(each) for each in zip(*finals, strict=True))
    return Padded(steps, input.lengths), states if op == "LSTM" else states[0]
