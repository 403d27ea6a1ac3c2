"""Samples made louder and quieter, to see whether a lossy artifact holds beyond the levels that they have."""

import contextlib
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelport.build.reference.reference import EntryReference, Stretch
from modelport.build.sources.source import SourceEntry
from modelport.runtime.core.progress import tell
from modelport.runtime.core.tensors import Array, Case, Tensors, is_float, read_case, write_case

LOUDER, QUIETER = 2.0, 1 / 4
FAR_LOUDER, FAR_QUIETER = 8.0, 1 / 32

_WORK = 0.4  # Nominal seconds, for each gain.
_MOST_SAMPLES = 8
_LEVEL_SAMPLES = 32
_OFFSET = 4.0  # Values whose mean is so many standard deviations from zero vary about that mean.
_AT_THE_BOUND = 0.2  # So many samples reaching the same extreme show that it is the format's, as white is an image's.
_MOST_COLUMNS = 4096


@dataclass(frozen=True)
class _Level:
    centre: Array
    low: float
    high: float

    def scaled(self, array: Array, gain: float) -> Array:
        moved = np.clip(self.centre + gain * (array - self.centre), self.low, self.high)
        return np.asarray(np.where(np.isfinite(array), moved, array), array.dtype)


class Stretcher:
    """Writes its cases into `folder`. The inputs in `state` are left as they are."""

    def __init__(
        self,
        entry: SourceEntry,
        reference: EntryReference,
        samples: Sequence[Path],
        state: Container[str],
        folder: Path,
    ) -> None:
        self._entry, self._folder, self._written = entry, folder, 0
        self._count = int(np.clip(_WORK / reference.call_work, 1, _MOST_SAMPLES))
        names = [name for name, role in reference.prober.roles.items() if role.kind == "float" and name not in state]
        calls = [read_case(path).inputs for path in samples[:_LEVEL_SAMPLES]] if names else []
        levels = {name: _find_level([inputs[name] for inputs in calls]) for name in names if calls}
        self._levels = {name: level for name, level in levels.items() if level}

    def stretch(self, samples: Sequence[Path], gain: float) -> tuple[Stretch, ...]:
        """None if there is nothing to scale, or the source has no finite answer at that level."""
        is_far = gain in (FAR_LOUDER, FAR_QUIETER)
        if gain == FAR_LOUDER and all(np.isfinite(level.high) for level in self._levels.values()):
            return ()
        label = f"inputs {gain:g} times as loud" if gain > 1 else f"inputs at 1/{1 / gain:g} of the samples' level"
        paths = []
        for sample in samples[: self._count] if self._levels else ():
            tell(label)
            inputs = read_case(sample).inputs
            inputs |= {name: level.scaled(inputs[name], gain) for name, level in self._levels.items()}
            if outputs := self._finite_answer(inputs):
                self._written += 1
                paths.append(self._folder / f"stretched-{self._written}.npz")
                write_case(paths[-1], Case(inputs, outputs))
        return (Stretch(label, tuple(paths), is_far),) if paths else ()

    def _finite_answer(self, inputs: Tensors) -> Tensors | None:
        with contextlib.suppress(Exception):
            outputs = self._entry(inputs)
            # Minus infinity is how a score is ruled out.
            if not any(
                np.isnan(array).any() or np.isposinf(array.real).any() for array in outputs.values() if is_float(array)
            ):
                return outputs
        return None


def _find_level(arrays: Sequence[Array]) -> _Level | None:
    """An input's level, or None for what is no signal, such as a setting that is one number."""
    arrays = [array for array in arrays if array.size > 1 and array.dtype.kind == "f" and np.isfinite(array).all()]
    if not arrays:
        return None
    is_table = all(array.ndim == 2 and array.shape[1] == arrays[0].shape[-1] <= _MOST_COLUMNS for array in arrays)
    if is_table and sum(map(len, arrays)) >= _MOST_SAMPLES:
        values = np.concatenate(arrays, dtype=np.float64)
    else:
        values = np.concatenate([array.ravel()[:: 1 + array.size // 10_000] for array in arrays], dtype=np.float64)
    mean = values.mean(0)
    centre = np.where(np.abs(mean) > _OFFSET * values.std(0), mean, 0)
    lows, highs = (np.array([float(end(array)) for array in arrays]) for end in (np.min, np.max))
    span = highs.max() - lows.min()
    return _Level(centre, -_bound(-lows, span), _bound(highs, span))


def _bound(tops: Array, span: float) -> float:
    reaching = np.count_nonzero(tops >= tops.max() - 1e-6 * span)
    return float(tops.max()) if reaching >= max(3, _AT_THE_BOUND * len(tops)) else np.inf
