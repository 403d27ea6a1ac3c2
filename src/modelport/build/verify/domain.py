"""Narrow an artifact's domain, so that it leaves out the probes far outside the samples on which it is wrong."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from modelport.build.reference.probes import Probe
from modelport.runtime.core.domain import Domain, empty_axes, peak_of
from modelport.runtime.core.draws import SEED
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import read_case

_FAR_LOUDER = 8.0
_FAR_SHORTER = 4
_LARGE_INTEGER = 2.0**16
_MARGIN = 4.0  # Where the fault begins is not known, so the limit keeps this far from where it was seen.


@dataclass(frozen=True)
class Extent:
    """One call's sizes, and each input's largest magnitude: infinite if it has a NaN."""

    sizes: dict[str, int]
    peaks: dict[str, float]


class Extents:
    """The extents of one entry's checks."""

    def __init__(self, signature: Signature, samples: Sequence[Probe]) -> None:
        self._signature = signature
        self._known: dict[Probe, Extent] = {}
        self._samples = samples

    def of(self, probe: Probe) -> Extent:
        if probe not in self._known:
            inputs = read_case(probe.path).inputs
            numbers = {name: array for name, array in inputs.items() if array.dtype.kind in "iufc" and name != SEED}
            peaks = {name: math.inf if math.isnan(peak := peak_of(array)) else peak for name, array in numbers.items()}
            self._known[probe] = Extent(self._signature.sizes(inputs), peaks)
        return self._known[probe]

    def holds(self, domain: Domain, probe: Probe) -> bool:
        if not domain.is_narrowed:
            return True
        extent = self.of(probe)
        is_quiet = all(extent.peaks[name] <= limit for name, limit in domain.peaks.items())
        return is_quiet and all(extent.sizes[axis] >= least for axis, least in domain.least_sizes.items())

    def empty(self, probe: Probe) -> tuple[str, ...]:
        return empty_axes(self.of(probe).sizes, self._signature)

    def is_far(self, probe: Probe) -> bool:
        return probe.kind != "sample" and bool(self._far_inputs(probe) or self._far_axes(probe))

    def without(self, domain: Domain, missed: Sequence[Probe], passed: Sequence[Probe]) -> Domain:
        """Every limit is a value or a size of some check that was `passed`. The `missed` probes are far ones."""
        peaks, least_sizes = dict(domain.peaks), dict(domain.least_sizes)
        right = [self.of(probe) for probe in passed]
        for probe in missed:
            if not self.holds(Domain(peaks, least_sizes), probe):
                continue
            inputs = self._far_inputs(probe)
            for name in inputs:
                below = [each.peaks[name] for each in right if _MARGIN * each.peaks[name] < self.of(probe).peaks[name]]
                peaks[name] = min(peaks.get(name, math.inf), max([self._sampled_peak(name), *below]))
            for axis in () if inputs else self._far_axes(probe):
                least = self._sampled_least(axis)
                least_sizes[axis] = min([least, *(e.sizes[axis] for e in right if 2 * e.sizes[axis] >= least)])
        return dataclasses.replace(
            domain, peaks={name: _rounded_up(peak) for name, peak in peaks.items()}, least_sizes=least_sizes
        )

    def _sampled_peak(self, name: str) -> float:
        return max(self.of(sample).peaks[name] for sample in self._samples)

    def _sampled_least(self, axis: str) -> int:
        return min(self.of(sample).sizes[axis] for sample in self._samples)

    def _far_inputs(self, probe: Probe) -> list[str]:
        integers = {spec.name for spec in self._signature.inputs if "int" in spec.dtype}
        return [
            name
            for name, peak in self.of(probe).peaks.items()
            if peak > _FAR_LOUDER * self._sampled_peak(name) and (name not in integers or peak >= _LARGE_INTEGER)
        ]

    def _far_axes(self, probe: Probe) -> list[str]:
        sizes = self.of(probe).sizes
        return [axis for axis, size in sizes.items() if 0 < _FAR_SHORTER * size <= self._sampled_least(axis)]


def _rounded_up(peak: float) -> float:
    """Round up to two digits, which say nothing of any one sample."""
    unit = 10.0 ** (math.floor(math.log10(peak)) - 1) if peak else 1.0
    return float(f"{math.ceil(round(peak / unit, 9)) * unit:.2g}")
