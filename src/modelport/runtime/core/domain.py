"""The inputs that an artifact is known to be right on, where that is not simply all that its signature allows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors

DOMAINS = "domains"  # The runtime option that holds the fields of Domain, for each entry.


@dataclass(frozen=True)
class Domain:
    """Each input in `peaks` holds no NaN and no larger magnitude, and each axis in `least_sizes` is no shorter.

    Axes that the signature does not allow to be empty may be, in just the combinations that `empty` lists.
    """

    peaks: dict[str, float] = field(default_factory=dict)
    least_sizes: dict[str, int] = field(default_factory=dict)
    empty: tuple[tuple[str, ...], ...] = ()

    @property
    def is_narrowed(self) -> bool:
        return bool(self.peaks or self.least_sizes)

    def excludes_values(self, inputs: Tensors) -> str | None:
        """Why the domain excludes these values, or None."""
        for name, limit in self.peaks.items():
            if not (peak := peak_of(inputs[name])) <= limit:
                return f'"{name}" holds {peak:.3g}, and the artifact was verified only up to ±{limit:.3g}'
        return None

    def excludes_sizes(self, inputs: Tensors, signature: Signature) -> str | None:
        sizes = signature.sizes(inputs)
        for axis, least in self.least_sizes.items():
            if sizes[axis] < least:
                return f'"{axis}" is {sizes[axis]}, and the artifact was verified only from {least} up'
        empty = empty_axes(sizes, signature)
        if empty and empty not in self.empty:
            return f"the artifact was not verified with {' and '.join(empty)} empty"
        return None

    def holds(self, inputs: Tensors, signature: Signature) -> bool:
        return not (self.excludes_sizes(inputs, signature) or self.excludes_values(inputs))

    def as_option(self) -> dict[str, Any]:
        fields = {"peaks": self.peaks, "least_sizes": self.least_sizes, "empty": list(map(list, self.empty))}
        return {name: value for name, value in fields.items() if value}

    def __str__(self) -> str:
        """The inputs that lie outside the domain, in words."""
        parts = [f'"{name}" with NaNs or values beyond ±{limit:.3g}' for name, limit in self.peaks.items()]
        return ", or ".join([*parts, *(f'"{axis}" under {least}' for axis, least in self.least_sizes.items())])


def peak_of(array: Array) -> float:
    """The largest magnitude; NaN if there is one. It makes no copy of real numbers."""
    if not array.size:
        return 0.0
    if array.dtype.kind == "c":
        return float(np.abs(array).max())
    high = float(array.max())
    return high if math.isnan(high) else max(high, -float(array.min()))


def empty_axes(sizes: Mapping[str, int], signature: Signature) -> tuple[str, ...]:
    return tuple(sorted(axis for axis, size in sizes.items() if not size and signature.axes[axis].min))


def domain_of(options: Mapping[str, Any], entry: str) -> Domain:
    fields = options.get(DOMAINS, {}).get(entry, {})
    return Domain(fields.get("peaks", {}), fields.get("least_sizes", {}), tuple(map(tuple, fields.get("empty", ()))))


def narrowness(options: Mapping[str, Any]) -> tuple[int, int]:
    """Of two exact artifacts, the one with less is the better to fall back on. An empty batch is not worth one."""
    domains = [domain_of(options, entry) for entry in options.get(DOMAINS, {})]
    limits = sum(len(each.peaks) + len(each.least_sizes) for each in domains)
    return limits, -sum("batch" not in axes for each in domains for axes in each.empty)


def left_out(options: Mapping[str, Any]) -> str:
    """In words, the inputs that an artifact with these options is wrong on. Empty if there are none."""
    return ", or ".join(filter(None, (str(domain_of(options, entry)) for entry in options.get(DOMAINS, {}))))
