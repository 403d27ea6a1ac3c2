"""A kernel: one operator after the runtime's fusions, as the few numbers that its time depends on."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

RUN = "Run"  # The kind of what a call costs before any operator runs.


@dataclass(frozen=True)
class Kernel:
    """Kernels of one `kind` run the same code, and have the same `sizes`.

    Every kind has `work` (multiplications, or else elements), the bytes `read`, `written` and of `weights`, `moves`
    (its secondary loop) and `footprint`: the bytes that the whole model touches, which decide what stays in cache.
    With `doubt`, its sizes are not all known.
    """

    name: str
    op: str
    kind: str
    sizes: dict[str, int]
    doubt: bool = False


def traffic(work: int, read: int, written: int, weights: int = 0, moves: int = 0, **others: int) -> dict[str, int]:
    return {
        "work": work,
        "read": read,
        "written": written,
        "weights": weights,
        "moves": moves,
        "footprint": 0,
        **others,
    }


def with_footprint(kernels: Sequence[Kernel]) -> list[Kernel]:
    weights = sum(kernel.sizes["weights"] for kernel in kernels)
    footprint = weights + max((kernel.sizes["read"] + kernel.sizes["written"] for kernel in kernels), default=0)
    return [dataclasses.replace(kernel, sizes=kernel.sizes | {"footprint": footprint}) for kernel in kernels]


def convolution(
    family: str, source: Sequence[int], weight: Sequence[int], result: Sequence[int], groups: int, stride: int = 1,
    dilation: int = 1, padding: int = 0, item: int = 4, activation: int = 0, residual: int = 0,
) -> tuple[str, dict[str, int]]:  # fmt: skip
    """The kind and sizes, from shapes with the channels second. `item` is the bytes of one element."""
    taps, area, inputs = math.prod(weight[2:]), math.prod(result[2:]), source[1] // groups
    positions = math.prod(source[2:]) if family == "ConvTranspose" else area
    variant = "depthwise" if groups > 1 and inputs == 1 else "pointwise" if taps == 1 else "spatial"
    if family == "BlockedConv" and groups == 1 and inputs < 8:  # It reads the plain layout.
        variant = "stem"
    sizes = traffic(
        result[0] * positions * result[1] * inputs * taps, item * math.prod(source), item * math.prod(result),
        item * math.prod(weight), result[0] * positions * source[1] * taps, batch=result[0], groups=groups,
        inputs=inputs, outputs=result[1] // groups, depth=inputs * taps, area=area, width=result[-1], taps=taps,
        kernel=weight[-1], stride=stride, dilation=dilation, padding=padding, rank=len(result) - 2,
        activation=activation, residual=residual,
    )  # fmt: skip
    return family if family in ("ConvTranspose", "ConvInteger") else f"{family}.{variant}", sizes


def product(
    batch: int, rows: int, depth: int, columns: int, fixed: bool, item: int = 4, form: int = 0
) -> tuple[str, dict[str, int]]:
    """The second operand of a `fixed` product is a weight. `form` tells apart operators that share the kind."""
    second = item * batch * depth * columns
    sizes = traffic(
        batch * rows * depth * columns, 4 * batch * rows * depth + second * (not fixed), 4 * batch * rows * columns,
        second * fixed, batch, rows=rows, depth=depth, columns=columns, form=form,
    )  # fmt: skip
    variant = "activations" if not fixed else "vector" if rows == 1 else "weights"
    return f"{'MatMul' if item == 4 else 'IntegerMatMul'}.{variant}", sizes


def pooling(
    source: Sequence[int], result: Sequence[int], window: Sequence[int], stride: int, item: int = 4
) -> dict[str, int]:
    count, taps = math.prod(result), math.prod(window)
    return traffic(
        count * taps, item * math.prod(source), item * count, 0, count, planes=math.prod(source[:2]), taps=taps,
        width=result[-1], stride=stride, rank=len(source) - 2,
    )  # fmt: skip


def sweep(
    count: int, read: int, written: int, run: int = 0, mode: int = 0, span: int = 1, parts: int = 1
) -> dict[str, int]:
    """For a kernel that passes over `count` elements, `run` at a time.

    `span` is its other length, such as a stride or what it reduces; `mode` is which of its code paths it takes.
    """
    run = max(1, run or count)
    return traffic(count, read, written, 0, count // run, run=run, mode=mode, span=span, parts=parts)
