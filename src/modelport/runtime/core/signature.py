"""What an entry takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from modelport.runtime.core.tensors import Array


@dataclass(frozen=True)
class TensorSpec:
    """`shape` holds a size for a fixed axis and a name for a dynamic one. `dtype` is NumPy's name."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Axis:
    """A dynamic axis. `min` and `max` are enforced; `probed` only records the sizes that were verified."""

    min: int = 1
    max: int | None = None
    probed: tuple[int, ...] = ()

    def allows(self, size: int) -> bool:
        return self.min <= size and (self.max is None or size <= self.max)

    def __str__(self) -> str:
        return f"{self.min}..{'' if self.max is None else self.max}"


@dataclass(frozen=True)
class IdRange:
    """The integers that an input may hold: for all of it, or for each place along its last axis.

    It may also hold the `markers` for a missing value, such as -100.
    """

    low: tuple[int, ...]
    high: tuple[int, ...]
    markers: tuple[int, ...] = ()


@dataclass(frozen=True)
class Signature:
    """Inputs are passed to artifacts by name; outputs come back by position. `axes` covers the inputs' axes."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...] = ()
    axes: dict[str, Axis] = field(default_factory=dict)

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [spec.name for spec in self.outputs]

    def sizes(self, inputs: Mapping[str, Array]) -> dict[str, int]:
        """The size of each dynamic axis in these inputs."""
        return self.sizes_of({name: array.shape for name, array in inputs.items()})

    def sizes_of(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        return {
            axis: size
            for spec in self.inputs
            for axis, size in zip(spec.shape, shapes[spec.name], strict=True)
            if isinstance(axis, str)
        }


def declare(inputs: Mapping[str, tuple[str, Sequence[int | None]]]) -> Signature:
    """A signature from each input's dtype and shape, where the file does not say which unknown sizes are equal.

    So each has its own name, until the samples tell.
    """
    specs: list[TensorSpec] = []
    axes: dict[str, Axis] = {}
    for name, (dtype, sizes) in inputs.items():
        plain = "".join(letter if letter.isalnum() else "_" for letter in name)
        shape: Sequence[int | str] = [
            size if size is not None else "batch" if index == 0 and "batch" not in axes else f"{plain}_{index}"
            for index, size in enumerate(sizes)
        ]
        axes |= {axis: Axis() for axis in shape if isinstance(axis, str)}
        specs.append(TensorSpec(name, dtype, tuple(shape)))
    return Signature(tuple(specs), (), axes)
