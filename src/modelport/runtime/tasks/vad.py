"""Voice activity detection with Silero's model: find a recording's speech, and cut the rest out."""

import bisect
import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Array
from modelport.runtime.engines.runner import Settings
from modelport.runtime.system.full_disk import explaining_full_disk

Span: TypeAlias = tuple[int, int]  # Its first sample, and the one after its last.

RATE = 16000
_FRAME, _CONTEXT, _STATE = 512, 64, (1, 1, 128)
_BEGINS, _ENDS = 0.5, 0.35  # Speech begins at the first probability, and goes on until it is under the second.
# The onset of music or noise looks like speech for a moment. So brief a run counts only if it is sure.
_BRIEF_FRAMES, _SURE = 8, 0.9
_SHORTEST_PAUSE = round(1.0 * RATE)  # A shorter one belongs to the speech.
_MARGIN = round(0.3 * RATE)
_BREATH = round(0.4 * RATE)  # No word has so long a pause in it.
_WORD_MARGIN = 0.1  # Seconds.
_BLOCK = 1 << 18  # Samples.
_HELD_BYTES = 32 << 20  # A longer recording waits on disk, so that it is decoded only once.


def open_detector(path: Path) -> Any:
    from modelport.runtime.engines.onnx.locations import external_locations
    from modelport.runtime.engines.onnx.runner import open_session

    if external_locations(path):
        raise InputError(f"The bundle's {path.name} names other files. Build the bundle again.")
    return open_session(path.read_bytes(), Settings(threads=1))


class Timeline:
    """The `spans` that are kept of a recording of `length` samples. It maps times in what is kept to the recording.

    `runs` are the speech itself, from one short pause to the next.
    """

    def __init__(self, spans: Sequence[Span], length: int, runs: Sequence[Span] = ()) -> None:
        self.spans, self.length, self._runs = spans, length, runs
        self._ends = list(itertools.accumulate(end - first for first, end in spans))

    def span_of(self, start: float, end: float) -> int:
        """The span with the most speech between these times. A word's times often take in the pause beside it."""
        ends = self._ends
        first, last = (min(bisect.bisect(ends, time * RATE), len(ends) - 1) for time in (start, end))

        def overlap(number: int) -> float:
            begin = ends[number - 1] if number else 0
            return min(end * RATE, ends[number] - _MARGIN) - max(start * RATE, begin + _MARGIN)

        return max(range(first, max(first, last) + 1), key=overlap)

    def restored(self, time: float, number: int) -> float:
        """The time in the recording, within the span of that number."""
        first, end = self.spans[number]
        sample = end - (self._ends[number] - time * RATE)
        return round(float(min(max(sample, first), end)) / RATE, 2)

    def trimmed(self, start: float, end: float) -> tuple[float, float]:
        """A word's times in the recording, without a pause that they take in."""
        after = bisect.bisect(self._runs, start * RATE, key=lambda run: run[1])
        before = bisect.bisect(self._runs, end * RATE, key=lambda run: run[0])
        touched = [(max(start, first / RATE), min(end, last / RATE)) for first, last in self._runs[after:before]]
        first, last = max(touched, key=lambda part: part[1] - part[0], default=(start, end))
        return round(max(start, first - _WORD_MARGIN), 2), round(min(end, last + _WORD_MARGIN), 2)


class KeptSpeech:
    """A recording without its music, noise and long silences."""

    def __init__(self, file: IO[bytes], timeline: Timeline) -> None:
        self._file, self.timeline = file, timeline

    def blocks(self) -> Iterator[Array]:
        for first, end in self.timeline.spans:
            for start in range(first, end, _BLOCK):
                self._file.seek(4 * start)
                yield np.frombuffer(self._file.read(4 * min(_BLOCK, end - start)), np.float32)


@contextlib.contextmanager
def speech_in(blocks: Iterable[Array], detector: Any) -> Iterator[KeptSpeech]:
    with tempfile.SpooledTemporaryFile(_HELD_BYTES) as file:

        def kept(block: Array) -> Array:
            file.write(block.tobytes())
            return block

        with explaining_full_disk(Path(tempfile.gettempdir()), "set TMPDIR"):
            probabilities = np.concatenate(list(_probabilities(map(kept, blocks), detector)))
        length = file.tell() // 4
        yield KeptSpeech(file, Timeline(find_spans(probabilities, length), length, find_runs(probabilities, _BREATH)))


def _probabilities(blocks: Iterable[Array], detector: Any) -> Iterator[Array]:
    """Of speech, in each frame. The last frame is filled with silence."""
    held, state = np.zeros(_CONTEXT, np.float32), dict.fromkeys("hc", np.zeros(_STATE, np.float32))
    for block in itertools.chain(blocks, [np.zeros(_FRAME - 1, np.float32)]):
        check_wanted()
        held = np.concatenate([held, block])
        if len(held) >= _CONTEXT + _FRAME:
            frames = np.lib.stride_tricks.sliding_window_view(held, _CONTEXT + _FRAME)[::_FRAME]
            probabilities, state["h"], state["c"] = detector.run(None, {"input": frames.copy()} | state)
            held = held[len(frames) * _FRAME :]
            yield probabilities


def find_runs(probabilities: Array, shortest_pause: int) -> list[Span]:
    """The speech, with any shorter pause in it."""
    edges = np.flatnonzero(np.diff(probabilities >= _ENDS, prepend=False, append=False))
    runs: list[Span] = []
    for first, end in edges.reshape(-1, 2).tolist():
        if probabilities[first:end].max() >= (_SURE if end - first < _BRIEF_FRAMES else _BEGINS):
            goes_on = runs and first * _FRAME - runs[-1][1] < shortest_pause
            runs.append((runs.pop()[0] if goes_on else first * _FRAME, end * _FRAME))
    return runs


def find_spans(probabilities: Array, length: int) -> list[Span]:
    """What to keep: the speech, with a margin. A short pause stays, even at either end, so a clean clip is whole."""
    return [
        (0 if first < _SHORTEST_PAUSE else first - _MARGIN, length if length - end < _SHORTEST_PAUSE else end + _MARGIN)
        for first, end in find_runs(probabilities, _SHORTEST_PAUSE)
    ]
