"""The reference networks, whose times say how fast a machine is at one moment.

Profiles hold those times, so the networks can never change.

One would not do. A shared machine's arithmetic, the traffic between its cores and its memory drift apart: when two
virtual cores move to different dies, a MobileNet takes twice as long, and a large matrix product barely changes.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeAlias

import onnx
from pydantic import Field

from modelport.latency.builder import Builder
from modelport.latency.layers import conv, layer_norm, linear, reshape, transpose

REFERENCE_BYTES = 65 << 20
_PER_MILLE = 1000
_USUAL_TRAFFIC = 2.5  # It only brings that ratio near 1.

Positive: TypeAlias = Annotated[float, Field(gt=1e-9, lt=1e12)]


@dataclass(frozen=True)
class Pace:
    """Each reference network's milliseconds."""

    memory: Positive
    arithmetic: Positive
    mixed: Positive

    @property
    def unit(self) -> float:
        """Calibrated times are stored as multiples of this."""
        return math.cbrt(self.memory * self.arithmetic * self.mixed)

    def sizes(self) -> dict[str, int]:
        """How the three stand to one another, as further sizes of a kernel."""
        shares = {"memory": self.memory / self.unit, "mixed": self.mixed / self.unit}
        shares["traffic"] = self.mixed / self.arithmetic / _USUAL_TRAFFIC
        return {name: round(_PER_MILLE * share) for name, share in shares.items()}

    def gap(self, other: Pace) -> float:
        """The most that a reference's time differs, as a logarithm."""
        return max(abs(math.log(a / b)) for a, b in zip(vars(self).values(), vars(other).values(), strict=True))


def typical_pace(paces: Sequence[Pace]) -> Pace:
    return Pace(*(statistics.median(each) for each in zip(*(vars(pace).values() for pace in paces), strict=True)))


def reference_networks() -> list[onnx.ModelProto]:
    """In the order of Pace's fields."""
    memory, arithmetic, mixed = nets = [Builder(0, math.inf, REFERENCE_BYTES) for _ in range(3)]
    linear(memory, memory.input(1, 4096), 4096, bias=False)
    linear(arithmetic, arithmetic.input(192, 512), 512, bias=False)
    x = conv(mixed, conv(mixed, mixed.input(1, 64, 28, 28), 64, 3, activation="Relu"), 64, 3, groups=64)
    x = layer_norm(mixed, transpose(mixed, reshape(mixed, conv(mixed, x, 64), 1, 256, 196), 0, 2, 1))
    linear(mixed, linear(mixed, x, 512, activation="Gelu"), 256)
    return [net.model() for net in nets]
