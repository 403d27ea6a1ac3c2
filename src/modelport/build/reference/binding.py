"""Turn the user's samples into an entry's named arrays."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

from modelport.build.encoders.encoder import Encoder
from modelport.build.encoders.processor import FailedProcessor, ProcessorEncoder
from modelport.build.reference.store import Kept
from modelport.build.samples.gather import split_label
from modelport.build.samples.read import Sample
from modelport.build.sources.own_code import quote, raising_line
from modelport.build.sources.source import SourceEntry
from modelport.runtime.core.errors import InputError, ModelportError, first_line
from modelport.runtime.core.tensors import Tensors, read_case

T = TypeVar("T")
Bound: TypeAlias = Iterator[tuple[Sample, Tensors]]


def encode_samples(encoder: Encoder, entry: SourceEntry, samples: Iterable[Sample]) -> Iterator[Sample]:
    """Each sample as arrays, with its label filled in."""
    for sample in samples:
        data = encoder.encode(sample, entry.whole_parameters(), entry.declared)
        data, label = split_label(data, entry.parameters(), isinstance(encoder, ProcessorEncoder | FailedProcessor))
        yield dataclasses.replace(sample, kind="arrays", data=data, label=sample.label if label is None else label)


def bind_samples(entry: SourceEntry, samples: Iterable[Sample]) -> Bound:
    current: list[Sample] = []

    def named() -> Iterator[tuple[str, Any]]:
        for sample in samples:
            current[:] = [sample]
            yield sample.name, sample.data

    return ((current[0], inputs) for inputs in entry.bind(named()))


def weigh_sample(entry: SourceEntry, sample: Kept) -> float:
    """The work of one call, in nominal seconds."""
    return max(answer(lambda inputs: entry.weigh(inputs, entry)[1], sample.name, read_case(sample.path).inputs), 1e-6)


def answer(call: Callable[[Tensors], T], name: str, inputs: Tensors) -> T:
    """The source's answer to the sample `name`, which it has to take."""
    try:
        return call(inputs)
    except ModelportError:
        raise
    except Exception as error:
        given = ", ".join(f'"{key}" {array.dtype}{list(array.shape)}' for key, array in inputs.items())
        place = raising_line(error, ())
        raise InputError(
            f"The model refuses {name} ({given}): {first_line(error)}\n"
            + (f"  {quote(*place)}\n" if place else "")
            + "  Check each array's dtype and rank: a sample is one whole call, batch axis included."
        ) from error
