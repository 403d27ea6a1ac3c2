"""Predict, from the search samples, how a quantised model will fare at the lossy gate on other samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelport.core.fidelity import MAX_SNR_DB, Fidelity, decibels, real_positions, without_fill
from modelport.core.job import Job
from modelport.core.tensors import Array, Case, Tensors, is_float
from modelport.quantise.cases import Call, Clock, cases_within, search_cases

MARGIN_DB = 0.7
_ENOUGH_ROWS = 300
_AMPLE_DB = 10.0
_ONE_SAMPLE_DB = 6.0
_FLIP_SHARE = 0.6  # Of the flipped labels that the gate allows; the rest is left for bad luck.


@dataclass(frozen=True)
class Forecast:
    """`spare_db` is how far the noise may still rise; a shortfall is negative.

    It is `doubtful` when it rests on few labels: the rare close call that flips may not be among them.
    `noisiest` has the search cases that were run, from the one that suffered most.
    """

    snr_db: float
    spare_db: float
    noisiest: tuple[Path, ...]
    doubtful: bool = False

    @property
    def passes(self) -> bool:
        return self.spare_db >= 0


def predict(call: Call, job: Job, clock: Clock) -> Forecast:
    """Noise is judged on the search cases. Flipped labels are rare, so the calibration cases help to count them."""
    fidelity, judged = Fidelity(job.gate), len(search_cases(job))
    contests: dict[str, list[Array]] = defaultdict(list)
    noises: dict[Path, float] = {}
    rows, paths = 0, (*job.search, *job.calibration)
    for number, case in enumerate(cases_within(paths, clock)):
        if number >= judged and not 0 < rows < _ENOUGH_ROWS:
            break
        outputs = dict(zip(case.outputs, call(case.inputs), strict=True))
        if any(outputs[name].shape != expected.shape for name, expected in case.outputs.items()):
            return Forecast(-MAX_SNR_DB, -MAX_SNR_DB, (paths[number],))
        if number < judged:
            fidelity.add(case, outputs)
            noises[paths[number]] = noise_shares([case], [list(outputs.values())]).max()
        for name, expected in case.outputs.items():
            if job.gate.is_score(name) and is_float(expected) and expected.ndim and expected.shape[-1] > 1:
                contests[name].append(_contests(expected, outputs[name], case.inputs))
                rows += len(contests[name][-1])
    allowed = _FLIP_SHARE * (1 - job.gate.min_agreement)
    pooled = {name: np.concatenate(parts) for name, parts in contests.items()}
    spares = [_spare_before_flips(each[each[:, 0] > fidelity.near_tie(name)], allowed) for name, each in pooled.items()]
    # Close calls cluster in some clips and not in others, so a few clips foretell them poorly, however many frames.
    spares = [spare - max(0.0, _ONE_SAMPLE_DB / judged**0.5 - MARGIN_DB) for spare in spares]
    spare = min([fidelity.snr_db() - job.gate.min_snr, *spares]) - float(job.options.get("margin_db", MARGIN_DB))
    agreements = [output.agreement for output in fidelity.outputs() if output.snr_db is None]
    if any(agreement is not None and agreement < job.gate.min_agreement for agreement in agreements):
        # Integer outputs that differ say that the noise has to fall, but not by how much.
        spare = min(spare, -3.0)
    noisiest = tuple(sorted(noises, key=noises.__getitem__, reverse=True))
    return Forecast(fidelity.snr_db(), spare, noisiest, doubtful=0 < rows < _ENOUGH_ROWS and spare < _AMPLE_DB)


def _contests(expected: Array, got: Array, inputs: Tensors) -> Array:
    """For each row but padding: the winner's lead over the runner-up, and how far the error moved it."""
    pair = np.argpartition(expected, -2, axis=-1)[..., -2:]
    with np.errstate(invalid="ignore"):
        lead, moved = (np.diff(np.take_along_axis(scores, pair, -1))[..., 0] for scores in (expected, got))
        swing = np.nan_to_num(np.abs(moved - lead), nan=np.inf)
    counted = np.isfinite(lead) & real_positions(inputs, expected.shape[:-1])
    return np.stack([np.extract(counted, lead), np.extract(counted, swing)], 1).astype(np.float64)


def _spare_before_flips(contests: Array, allowed: float) -> float:
    """The gain on the errors, in dB, at which the expected share of flipped rows reaches `allowed`.

    A count of actual flips would be 0 or 1 by luck. So an error of either sign counts, and near misses count in
    part. That is averaged with trying each error on every row's lead: steadier, but blind to close rows erring more.
    """
    if not len(contests):
        return MAX_SNR_DB
    lead, swing = contests.T
    spare_db = np.arange(-40, 40, 0.1)
    gains = 10 ** (spare_db / 20)
    leads = np.sort(lead)
    with np.errstate(over="ignore", divide="ignore"):
        own = [np.mean(1 / (1 + (lead / (gain * swing)) ** 6)) for gain in gains]
        crossed = [np.searchsorted(leads, gain * swing).mean() / len(leads) for gain in gains]
    return float(spare_db[np.mean([own, crossed], 0) / 2 <= max(allowed, 0.1 / len(leads))].max(initial=-40))


def noise_shares(cases: Sequence[Case], answers: Iterable[Sequence[Array]]) -> Array:
    """For each output, the power of its error over its own. Those of independent causes add up."""
    totals = np.sum([_powers(case, outputs) for case, outputs in zip(cases, answers, strict=True)], axis=0)
    return np.array([10 ** (-decibels(signal, noise) / 10) for signal, noise in totals])


def _powers(case: Case, outputs: Sequence[Array]) -> Array:
    """For each output, its power and that of its error."""
    powers = np.ones((len(outputs), 2))
    for row, want, got in zip(powers, case.outputs.values(), outputs, strict=True):
        if want.shape != got.shape:
            continue
        if is_float(want):
            data = without_fill(want)
            row[:] = np.square(want[data], dtype=float).sum(), np.square(got[data] - want[data], dtype=float).sum()
        else:
            row[:] = want.size, np.count_nonzero(want != got)
    return powers
