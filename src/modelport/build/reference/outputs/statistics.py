"""What an output's errors are measured against: how the source's answers vary, channel by channel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np

from modelport.build.core.fidelity import Hint, Meaning
from modelport.build.reference.outputs.answers import Answers, gather_answers
from modelport.build.reference.outputs.channels import CONSTANT, LEAST_VALUES, NARROW, SPARSE, Channels, find_channels
from modelport.build.reference.outputs.meanings import find_meanings
from modelport.build.reference.outputs.missing import quietly
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Array, Case, read_case

NEAR_TIE = 0.1  # Of the scores' usual spread. To lose so close a decision counts, but is not to lose its class.

_BAND = 4.0  # In a wide output, channels whose spreads are within this factor are judged together too.
_LOUD_SHARE = 0.25  # So many rows may be loud without raising what counts as usual.
_PATTERN = 0.9  # The share of all variation that a fixed pattern has to explain, to count as an offset.


@dataclass(frozen=True)
class OutputStatistics:
    """`mean` and `median` broadcast against a call's rows. The default one measures from zero.

    Channels lie along `axis`. `bands` has each one's band, or -1 if it hardly ever moves, and `variances` has each
    band's. `usual_row` is a row's power about the median, where each band's variance counts as 1. A magnitude is
    always above zero, so that a small value is no near miss of zero but a small answer.

    It measures every value but the `fills`. With an `outlier_level`, it leaves out padding and outliers instead, which
    could drown the errors of the rest. One that has `stricter` statistics for that holds the output to both.
    """

    meaning: Meaning = field(default_factory=Meaning)
    has_rows: bool = False
    mean: Array = field(default_factory=lambda: np.zeros(()))
    median: Array = field(default_factory=lambda: np.zeros(()))
    axis: int | None = None
    bands: Array = field(default_factory=lambda: np.zeros(1, int))
    variances: Array = field(default_factory=lambda: np.ones(1))
    usual_row: float = 1.0
    is_magnitude: bool = False
    near_ties: Mapping[str, float] = field(default_factory=dict)  # By decision.
    after_softmax: OutputStatistics | None = None  # For logits from which one class is chosen.
    channels: tuple[Channels, ...] = ()
    fills: tuple[float, ...] = ()
    outlier_level: float | None = None
    stricter: OutputStatistics | None = None


StatisticsByOutput: TypeAlias = Mapping[str, OutputStatistics]

_KNOWN: dict[str, dict[str, OutputStatistics]] = {}
_MOST_KNOWN = 4


def make_statistics(cases: Iterable[Case], meanings: Mapping[str, Meaning]) -> dict[str, OutputStatistics]:
    found = {name: OutputStatistics(meaning) for name, meaning in meanings.items() if meaning.is_state}
    with quietly():
        for name, answers in gather_answers(cases).items():
            meaning, whole = meanings.get(name, Meaning()), answers.unguessed or answers
            if name in found or np.isnan(whole.by_channel(None)).all():
                continue
            stricter = None
            if answers.unguessed and not np.isnan(answers.by_channel(None)).all():
                stricter = dataclasses.replace(_with_softmax(answers, meaning), outlier_level=answers.outlier_level)
            found[name] = dataclasses.replace(_with_softmax(whole, meaning), fills=whole.fills, stricter=stricter)
    return found


def statistics_of(cases: Sequence[Path], gate: Gate) -> dict[str, OutputStatistics]:
    """Statistics for outputs of which nothing is known but these Case files and the gate's `scores`."""
    hints: dict[str, Hint] = dict.fromkeys(gate.scores, "scores")
    return _remembered(cases, hints, lambda: find_meanings(map(read_case, cases), hints))


def statistics_in(cases: Sequence[Path], meanings: Mapping[str, Meaning]) -> dict[str, OutputStatistics]:
    """Those of Case files."""
    return _remembered(cases, ("meanings", meanings), lambda: meanings)


def _remembered(
    cases: Sequence[Path], detail: object, meanings: Callable[[], Mapping[str, Meaning]]
) -> dict[str, OutputStatistics]:
    """Every trial and every candidate is measured against the same few sets of files."""
    stamps = [(path, status.st_ino, status.st_mtime_ns, status.st_size) for path in cases for status in [path.stat()]]
    if (key := repr((stamps, detail))) not in _KNOWN:
        if len(_KNOWN) == _MOST_KNOWN:
            del _KNOWN[next(iter(_KNOWN))]
        _KNOWN[key] = make_statistics(map(read_case, cases), meanings())
    return _KNOWN[key]


def softmax(scores: Array, axis: int) -> Array:
    """A softmax in which NaN is no data, and stays NaN."""
    powers = np.exp(scores - np.nanmax(scores, axis, keepdims=True))
    return np.asarray(powers / np.nansum(powers, axis, keepdims=True))


def _with_softmax(answers: Answers, meaning: Meaning) -> OutputStatistics:
    """Scores that are known to be read through a softmax or a sigmoid share one unit. Other channels have their own."""
    stats = _measure_output(answers, meaning)
    if meaning.is_certain and meaning.is_probability:
        return stats
    if meaning.decisions not in (("class",), ("position",)) or not meaning.is_certain:
        return dataclasses.replace(stats, channels=find_channels(answers, stats.axis or _channel_axis(answers, 2)))
    probabilities = dataclasses.replace(answers, arrays=[softmax(array, meaning.axis) for array in answers.arrays])
    after = _measure_output(probabilities, Meaning(is_certain=True, is_probability=True))
    return dataclasses.replace(stats, after_softmax=after)


def channel_weights(bands: Array, variances: Array) -> Array:
    """Weights that bring every band to one scale. A channel that hardly moves is set against the largest."""
    return np.asarray(1 / np.maximum(np.append(variances, variances.max())[bands], 1e-300))


def _measure_output(answers: Answers, meaning: Meaning) -> OutputStatistics:
    axis = _channel_axis(answers)
    values, near_ties = answers.by_channel(axis), _near_ties(answers, meaning)
    if len(values) < LEAST_VALUES or np.nansum(np.nanvar(values, 0)) <= CONSTANT**2 * np.nanmean(values**2):
        # Nothing is seen to vary, so an error can only be set against the values themselves.
        power = np.array([np.nanmean(values**2) or 1.0])
        return OutputStatistics(meaning, answers.has_rows, variances=power, near_ties=near_ties)
    shape = [values.shape[1] if each == axis else 1 for each in range(answers.rank)]
    mean, median = (np.nan_to_num(centre(values, 0)).reshape(shape) for centre in (np.nanmean, _median))
    if (pattern := _fixed_pattern(answers, mean)) is not None:
        mean = median = pattern
    centred = dataclasses.replace(answers, arrays=[array - mean for array in answers.arrays])
    variances = np.nan_to_num(np.nanmean(np.square(centred.by_channel(axis)), 0))
    bands = _bands(values, variances, meaning)
    by_band = np.array([variances[bands == band].mean() for band in range(bands.max() + 1)])
    is_magnitude = bool(np.nanmin(values) > 0) and not meaning.is_probability
    weights = channel_weights(bands, by_band).reshape(shape)
    powers = [np.nanmean((weights * np.square(rows - median)).reshape(len(rows), -1), 1) for rows in answers.arrays]
    usual = float(np.nanquantile(np.concatenate(powers), 1 - _LOUD_SHARE)) or 1.0
    return OutputStatistics(
        meaning, answers.has_rows, mean, median, axis, bands, by_band, usual, is_magnitude, near_ties
    )


def _median(values: Array, axis: int) -> Array:
    """NumPy's `nanmedian` is slow on many channels."""
    whole = values[~np.isnan(values).all(1)]
    return np.asarray((np.nanmedian if np.isnan(whole).any() else np.median)(whole, axis))


def _channel_axis(answers: Answers, least_values: int = LEAST_VALUES) -> int | None:
    """The axis along which offsets and scales differ most."""

    def unexplained(axis: int) -> float:
        values = answers.by_channel(axis)
        variances = np.nanvar(values, 0, ddof=1)
        return float(np.nanmean(np.log(variances + 1e-12 * np.nanmax(variances) + 1e-300))) + 1 / len(values)

    axes = [axis for axis in answers.channel_axes if len(answers.by_channel(axis)) >= least_values]
    return min(axes, key=unexplained) if len(axes) > 1 else next(iter(axes), None)


def _fixed_pattern(answers: Answers, mean: Array) -> Array | None:
    """What every row has in common, such as a map's usual weather, where that would hide the rest."""
    if answers.rank < 3 or not all(answers.size(axis) for axis in range(1, answers.rank)):
        return None
    rows = np.concatenate(answers.arrays)
    if len(rows) < LEAST_VALUES:
        return None
    left = np.nanmean(np.nanvar(rows, 0, ddof=1))
    if not CONSTANT**2 * np.nanmean(rows**2) < left < (1 - _PATTERN) * np.nanmean(np.square(rows - mean)):
        return None
    return np.asarray(np.nan_to_num(np.nanmean(rows, 0, keepdims=True)))


def _bands(values: Array, variances: Array, meaning: Meaning) -> Array:
    """Class scores share one unit, and so do probabilities, however seldom one of them is large."""
    count, spreads = len(variances), np.sqrt(variances)
    if (meaning.is_certain or meaning.is_probability) and not meaning.channels:
        return np.zeros(count, int)
    moves = spreads > CONSTANT * np.sqrt(np.nan_to_num(np.nanmean(values**2, 0)))
    if count <= NARROW:
        keys = np.arange(count, dtype=float)
    else:
        usual = np.median(spreads[moves])
        moves &= (spreads > CONSTANT * usual) & (np.mean(values == 0, 0) < SPARSE)
        keys = np.round(np.log(spreads / usual) / np.log(_BAND))
    keys[list(meaning.channels)] = np.inf
    if not moves.any():
        return np.zeros(count, int)
    bands = np.full(count, -1)
    bands[moves] = np.unique(keys[moves], return_inverse=True)[1]
    return bands


def _near_ties(answers: Answers, meaning: Meaning) -> dict[str, float]:
    """A spread leaves out what is the same in every row, and for a choice also what is the same in all of a row."""
    spreads = {}
    if "class" in meaning.decisions:
        scores = answers.by_channel(meaning.axis)
        spreads["class"] = _usual_spread(scores - np.nanmean(scores, 1, keepdims=True))
    if "position" in meaning.decisions:
        within = [np.nanstd(array, meaning.axis).ravel() for array in answers.arrays]
        spreads["position"] = float(np.nanmedian(np.concatenate(within)))
    if "threshold" in meaning.decisions:
        scores = answers.by_channel(meaning.axis or None)
        spreads["threshold"] = _usual_spread(scores[:, meaning.channels] if meaning.channels else scores)
    return {decision: NEAR_TIE * float(np.nan_to_num(spread)) for decision, spread in spreads.items()}


def _usual_spread(scores: Array) -> float:
    if len(scores) < LEAST_VALUES:
        return float(np.nanstd(scores))
    return float(np.nanmedian(np.nanstd(scores, 0)))
