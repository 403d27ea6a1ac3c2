"""Bring the user's samples, however they were given, into one stream of named items."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from modelport.build.core.request import SampleFiles
from modelport.build.samples.read import Sample, read_samples
from modelport.runtime.core.errors import InputError

MAX_SCANNED = 2048  # Samples past this many are not looked at.


def from_files(
    files: SampleFiles, model_rate: int | None, class_names: Sequence[str] | None = None
) -> Sequence[Sample]:
    """`model_rate` is the sample rate that the model's own processor takes, if it has one."""
    if class_names is None and model_rate:
        class_names = ()  # A speech recogniser's metric would take any folder's name for a transcript.
    if files.sample_rate and model_rate not in (None, files.sample_rate):
        raise InputError(f"--sample-rate {files.sample_rate}: this model takes {model_rate} Hz. Drop the flag.")
    rate = files.sample_rate or model_rate
    return read_samples(
        files.path,
        sample_rate=rate,
        text_columns=files.text_columns,
        label_column=files.label_column,
        class_names=class_names,
    )


def as_list(samples: Any) -> Any:
    """Samples passed from Python, as something that can be read twice. One array or one dict is one sample."""
    if samples is None or isinstance(samples, Mapping):
        return samples
    if hasattr(samples, "__array__") and hasattr(samples, "shape"):
        return [samples]
    if not isinstance(samples, Iterable) and not hasattr(samples, "__getitem__"):
        raise InputError(f"The samples are a {type(samples).__name__}. Give a list of inputs, or a path.")
    return list(itertools.islice(samples, MAX_SCANNED))


def from_objects(samples: Any, entry: str | None, entries: Sequence[str], ordered: bool = False) -> Iterator[Sample]:
    """`samples` may map each entry's name to that entry's samples. With no `entry`, they are the whole model's."""
    if isinstance(samples, Mapping):
        if entry in samples:
            samples = samples[entry]
        elif entry is None and set(entries) & set(samples):
            raise InputError("The samples are keyed by entry, but the model has a whole. Give the whole's inputs.")
        elif set(entries) & set(samples):
            raise InputError(f'The samples have nothing for the entry "{entry}". Add that key.')
    if isinstance(samples, Mapping) or hasattr(samples, "shape"):
        samples = [samples]
    if not isinstance(samples, Iterable) and not hasattr(samples, "__getitem__"):
        raise InputError(f"The samples are a {type(samples).__name__}. Give a list of inputs.")
    numbered: Iterable[tuple[int, Any]] = enumerate(itertools.islice(samples, MAX_SCANNED), 1)
    if isinstance(samples, Sequence) and not ordered:
        numbered = ((index + 1, samples[index]) for index in _order(len(samples)))
    for number, item in numbered:
        is_text = isinstance(item, str) or (isinstance(item, tuple) and all(isinstance(part, str) for part in item))
        yield Sample(f"sample {number}", "text" if is_text else "arrays", item)


def shuffled(samples: Sequence[Sample]) -> Iterator[Sample]:
    return (samples[index] for index in _order(len(samples)))


def _order(count: int) -> list[int]:
    """Samples are often sorted by class or speaker, and only some of a large set are used."""
    order = list(range(count))
    if count > 16:
        random.Random(0).shuffle(order)
    return order[:MAX_SCANNED]


def cut_audio(samples: Iterable[Sample], rate: int, seconds: float) -> Iterator[Sample]:
    """Each audio file as a stream of chunks. The last is padded with silence."""
    size = max(1, round(rate * seconds))
    for number, sample in enumerate(samples):
        if sample.kind != "audio":
            yield sample
            continue
        padded = np.pad(sample.data, (0, -len(sample.data) % size))
        for index, chunk in enumerate(padded.reshape(-1, size), 1):
            yield Sample(f"chunk {index} of {sample.name}", "audio", chunk, group=number)


def split_label(data: Any, parameters: Sequence[str], has_processor: bool) -> tuple[Any, Any]:
    """A sample's "label" is not an input. Nor is "labels", with which a Hugging Face model would return a loss."""
    if isinstance(data, Mapping):
        for key in ("label", "labels"):
            if key in data and len(data) > 1 and (key not in parameters or (key == "labels" and has_processor)):
                return {name: value for name, value in data.items() if name != key}, data[key]
    return data, None
