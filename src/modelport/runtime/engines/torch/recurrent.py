"""Recurrent layers as single operators. torch.export and Inductor unroll torch's own, and so freeze the length."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_LIBRARY = torch.library.Library("modelport", "FRAGMENT")


def _run(operator: Any, *args: Any) -> tuple[Tensor, ...]:
    return tuple(each.contiguous() for each in operator(*args))


def _shapes(sequence: Tensor, state: Tensor | Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    states = [state] if isinstance(state, Tensor) else state
    is_bidirectional = settings[-2]
    width = states[0].shape[-1] * (2 if is_bidirectional else 1)
    return sequence.new_empty((*sequence.shape[:2], width)), *(each.new_empty(each.shape) for each in states)


def _define(name: str) -> tuple[Any, Any]:
    own = getattr(torch.ops.aten, name).input
    _LIBRARY.define(name + str(own._schema).partition(".input")[2])
    _LIBRARY.impl(name, functools.partial(_run, own), "CompositeExplicitAutograd")
    torch.library.register_fake(f"modelport::{name}", _shapes, lib=_LIBRARY)
    return own, getattr(torch.ops.modelport, name).default


OPAQUE = dict(map(_define, _NAMES))  # By torch's own operator. They take the same arguments.


def keep_layers_whole(module: torch.fx.GraphModule) -> None:
    for node in module.graph.nodes:
        node.target = OPAQUE.get(node.target, node.target)
    module.recompile()
