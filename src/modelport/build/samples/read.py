"""A user's sample files as one sequence, decoded only when a sample is asked for."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

from modelport.build.samples.arrays import read_arrays
from modelport.build.samples.class_folders import folder_labels
from modelport.build.samples.files import FoundFiles, find_files
from modelport.build.samples.kinds import Kind
from modelport.build.samples.labels import read_labels
from modelport.build.samples.text import read_texts
from modelport.runtime.core.errors import InputError
from modelport.runtime.media.audio import check_same_rate, read_audio
from modelport.runtime.media.decoding import within_memory
from modelport.runtime.media.images import read_image

MADE_UP = -1  # The group of samples that check an artifact, but neither tune nor judge a lossy one.


@dataclass(frozen=True)
class Sample:
    """`name` is for messages. `data` depends on `kind`:

    arrays: a dict of arrays (.npz) or one array (.npy), batch axis included; audio: mono float32, one axis;
    image: an RGB PIL image; text: a string, or a pair of them.

    Samples of one `group` come from one recording, and so are not shared out between tuning and judging.
    """

    name: str
    kind: Kind
    data: Any
    label: str | None = None
    group: int | None = None


class _LazySamples(Sequence[Sample]):
    def __init__(self, places: range, read: Callable[[int], Sample]) -> None:
        self._places = places
        self._read = read

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | Sequence[Sample]:
        if isinstance(index, slice):
            return _LazySamples(self._places[index], self._read)
        return self._read(self._places[index])


def read_samples(
    path: Path,
    *,
    sample_rate: int | None = None,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    class_names: Sequence[str] | None = None,
) -> Sequence[Sample]:
    """The samples in a file or under a folder, in natural order ("2" before "10"). There is at least one.

    `class_names` are the model's, if they are known. Only folders with those names then give labels.
    """
    found = find_files(path)
    if found.kind == "text":
        return _text_samples(found, text_columns, label_column, class_names)
    files = found.files
    if text_columns:
        raise InputError(f"--text-column is for text, but {path} holds {found.kind} files. Leave it out.")
    if found.kind == "audio" and sample_rate is None:
        check_same_rate(files)
    readers: dict[Kind, Callable[[Path], Any]] = {
        "arrays": read_arrays,
        "audio": functools.partial(read_audio, sample_rate=sample_rate),
        "image": read_image,
    }
    labels = read_labels(found, label_column) or folder_labels(found, class_names)

    def read(index: int) -> Sample:
        file = files[index]
        with within_memory(file):
            return Sample(_name(file, found), found.kind, readers[found.kind](file), labels.get(file))

    return _LazySamples(range(len(files)), read)


def _text_samples(
    found: FoundFiles, text_columns: Sequence[str], label_column: str | None, class_names: Sequence[str] | None
) -> list[Sample]:
    labels = read_labels(found, label_column)
    rows = {}
    for file in found.files:
        with within_memory(file):
            rows[file] = read_texts(file, text_columns, None if file in labels else label_column)
    if not labels and not any(label for each in rows.values() for _, _, label in each):
        labels = folder_labels(found, class_names)
    samples: list[Sample] = []
    for file, each in rows.items():
        name = _name(file, found)
        with within_memory(file):
            samples += [Sample(f"{name}:{line}", "text", text, label or labels.get(file)) for line, text, label in each]
    return samples


def _name(file: Path, found: FoundFiles) -> str:
    return file.relative_to(found.root).as_posix()
