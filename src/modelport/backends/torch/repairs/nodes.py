"""Put a node of our choice into the graph that the TorchScript exporter is tracing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch

MARKERS = "modelport"  # The domain of nodes that `subgraphs` later turns into If and Loop.


INTERNALS: Any = torch._C  # The tracer's own functions, which have no type stubs.


def is_tracing() -> bool:
    return torch._C._get_tracing_state() is not None


def is_traced(value: Any) -> TypeGuard[torch.Tensor]:
    """While tracing, sizes are tensors too."""
    return isinstance(value, torch.Tensor) and is_tracing()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    INTERNALS._set_tracing_state(None)
    try:
        yield
    finally:
        INTERNALS._set_tracing_state(state)


def concrete(value: Any) -> Any:
    """The Python value of a size or a condition on this example, taken on purpose and so without a warning."""
    with untraced():
        return value.item() if isinstance(value, torch.Tensor) else value


def as_tensor(value: Any) -> torch.Tensor:
    with untraced():
        if isinstance(value, torch.Tensor):
            return value
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


@dataclass(frozen=True)
class _Spec:
    op: str
    attributes: dict[str, Any]
    present: list[bool]
    results: list[torch.Tensor]
    shapes: list[list[int | None]]
    values: list[Any] = field(default_factory=list)


class _Node(torch.autograd.Function):
    """One output a call, since the exporter cannot drop an unused tuple. The first call makes the node."""

    @staticmethod
    def forward(ctx: Any, spec: _Spec, output: int, *inputs: torch.Tensor) -> torch.Tensor:
        return spec.results[output]

    @staticmethod
    def symbolic(graph: Any, spec: _Spec, output: int, *values: Any) -> Any:
        if output == 0:
            given = iter(values)
            inputs = [next(given) if present else _absent(graph) for present in spec.present]
            made = graph.op(spec.op, *inputs, outputs=len(spec.results), **spec.attributes)
            spec.values[:] = made if len(spec.results) > 1 else [made]
            for value, result, shape in zip(spec.values, spec.results, spec.shapes, strict=True):
                value.setType(torch._C.TensorType.get().with_dtype(result.dtype).with_sizes(shape))
        return spec.values[output]


def _absent(graph: Any) -> Any:
    value = graph.op("prim::Constant")
    value.setType(torch._C.OptionalType.ofTensor())
    return value


def node(
    op: str, inputs: Sequence[Any], results: Sequence[torch.Tensor], fixed: Sequence[int] = (), **attributes: Any
) -> tuple[torch.Tensor, ...]:
    """`results` are what the node gives on this example. Of their axes only those in `fixed` are taken to be so.

    Attribute names carry the exporter's type suffix, as in `axis_i`.
    """
    with untraced():
        copies = [result.detach().clone() for result in results]
        shapes = [[n if axis - c.ndim in fixed else None for axis, n in enumerate(c.shape)] for c in copies]
    spec = _Spec(op, attributes, [value is not None for value in inputs], copies, shapes)
    apply: Any = _Node.apply
    first = apply(spec, 0, *[as_tensor(value) for value in inputs if value is not None])
    return first, *(apply(spec, output, first) for output in range(1, len(copies)))
