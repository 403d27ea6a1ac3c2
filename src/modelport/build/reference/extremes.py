"""Probes that the usual ones cannot reach by degrees: empty axes, and integers up to the largest of their type."""

import dataclasses
import time

import numpy as np

from modelport.build.reference.observation import turn
from modelport.build.reference.probes import Prober
from modelport.runtime.core.tensors import count_elements, read_case

# Either side of where float32, 32-bit integers and float64 stop counting exactly.
_BITS = (17, 20, 22, 25, 28, 30, 31, 32, 36, 44, 54, 62)
_FEW_BITS = (20, 25, 30, 32, 54)
_QUICK_WORK = 0.02
_SLACK_SECONDS = 0.05


def probe_empty_axes(prober: Prober) -> None:
    """Probe with each axis empty alone, and then with all that the source took."""
    axes = [name for name, axis in prober.axes.items() if axis.min == 1]
    prober.axes |= {name: dataclasses.replace(prober.axes[name], min=0) for name in axes}
    taken = [name for name in axes if prober.add(turn(prober.base, name, 0), kind="shape")]
    prober.add(dataclasses.replace(prober.base, sizes={**prober.base.sizes, **dict.fromkeys(taken, 0)}), kind="shape")


def probe_large_integers(prober: Prober, unbounded: tuple[str, ...]) -> None:
    """An integer that sets the amount of work would never end, so the climb stops where a call grows."""
    dtypes = {spec.name: np.iinfo(spec.dtype) for spec in prober.signature.inputs if spec.name in unbounded}
    for name, kind in dtypes.items():
        usual: tuple[float, int] | None = None
        ladder = [bits for bits in (_BITS if prober.call_work < _QUICK_WORK else _FEW_BITS) if 2**bits < kind.max]
        for bits in ladder:
            design, started = dataclasses.replace(prober.base, bits=bits, only=name), time.process_time()
            if not prober.add(design, f'integers over 2**{bits} in "{name}"'):
                break
            seconds, elements = time.process_time() - started, count_elements(read_case(prober.probes[-1].path).outputs)
            usual = usual or (seconds, elements)
            if seconds > 4 * usual[0] + _SLACK_SECONDS or elements > 4 * usual[1]:
                break
        else:
            for bits in ladder[-1:] if kind.min else ():
                design = dataclasses.replace(prober.base, bits=bits, only=name, sign=-1)
                prober.add(design, f'integers under -2**{bits} in "{name}"')
