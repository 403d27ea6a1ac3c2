"""The mix of an earlier build, which a quantizer is told to repeat or to repair."""

from collections.abc import Sequence
from dataclasses import astuple

from modelport.build.core.job import Job
from modelport.runtime.bundle.build_record import LayerRecord

# A step's options. With the second, the gate has rejected that very mix, and layers may only be widened.
REPEAT, REPAIR = "repeat", "repair_from"

_BITS = {"int4": 4, "int8": 8, "int16": 16, "bf16": 16, "fp16": 16}


def as_option(layers: Sequence[LayerRecord]) -> list[tuple[str, ...]]:
    return list(map(astuple, layers))


def earlier_layers(job: Job, count: int) -> list[LayerRecord] | None:
    """None if there is no earlier mix, or if it is not of so many layers, as after a change in modelport's fusions."""
    layers = job.options.get(REPEAT) or job.options.get(REPAIR) or ()
    return [LayerRecord(*each) for each in layers] if layers and len(layers) == count else None


def is_repeated(job: Job, count: int) -> bool:
    return REPEAT in job.options and earlier_layers(job, count) is not None


def bits_of(precision: str) -> int:
    return _BITS.get(precision, 32)
