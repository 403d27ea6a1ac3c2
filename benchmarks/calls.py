"""The calls that contenders are judged and timed on: single samples, or batches of them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelport.runtime.core.tensors import Case, count_elements, read_case, write_case

BATCH_SIZES = {"sst2/dev.tsv": 32, "images": 16}


@dataclass(frozen=True)
class Call:
    """`path` has the inputs, whose rows are those of the `cases`."""

    path: Path
    cases: tuple[Path, ...]


def single_calls(subject, folder):
    """All of them, and a few of evenly spread sizes to time."""
    calls = [Call(path, (path,)) for path in sorted((folder / "judging").iterdir())]
    by_size = sorted(calls, key=lambda call: count_elements(read_case(call.path).inputs))
    count = 1 if subject.data in ("images", "speech") else 8
    return calls, [by_size[(2 * n + 1) * (len(calls) - 1) // (2 * count)] for n in range(count)]


def batched_calls(subject, folder):
    """The samples in their own order, so sentences of mixed lengths are padded to the longest."""
    paths, size = sorted((folder / "judging").iterdir()), BATCH_SIZES[subject.data]
    (folder / "batches").mkdir(exist_ok=True)
    calls = []
    for start in range(0, len(paths), size):
        calls.append(Call(folder / "batches" / paths[start].name, tuple(paths[start : start + size])))
        rows = [read_case(path).inputs for path in calls[-1].cases]
        write_case(calls[-1].path, Case({name: padded([row[name] for row in rows]) for name in rows[0]}))
    return calls, calls[: 1 if subject.data == "images" else 2]


def padded(rows):
    longest = max(row.shape[-1] for row in rows)
    return np.concatenate([np.pad(row, [(0, 0)] * (row.ndim - 1) + [(0, longest - row.shape[-1])]) for row in rows])
