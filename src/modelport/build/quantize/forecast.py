"""Predict, from the search samples, how a quantized model will fare at the lossy gate on other samples."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelport.build.core.job import Job
from modelport.build.quantize.cases import Call, Quota, cases_within, search_cases
from modelport.build.reference.outputs.statistics import StatisticsByOutput, statistics_in
from modelport.build.verify.neighbours import NeighbourTally
from modelport.build.verify.tally import Fidelity, FloatTally, least_neighbours
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Array, Case, Tensors, read_case
from modelport.runtime.core.tolerance import MAX_SNR_DB

MARGIN_DB = 0.7
_ENOUGH_ROWS = 300
_AMPLE_DB = 10.0
_ONE_SAMPLE_DB = 6.0
_UNKNOWN_DB = -3.0  # For a miss that says that the noise has to fall, but not by how much.
_FLIP_SHARE = 0.6  # Of the flipped labels that the gate allows; the rest is left for bad luck.
_EXPECTED_SHARE = 0.8  # The same for the gate's own estimate, which is steadier.
_NEIGHBOUR_SHARE = 0.95  # The same for neighbours, which are counted in their thousands.
_MOST_CONTESTS = 5000
_SPARES_DB = np.arange(-40, 40, 0.1)


@dataclass(frozen=True)
class Forecast:
    """`spare_db` is how far the noise may still rise; a shortfall is negative. `spares` has it for each output.

    It is `doubtful` when it rests on few labels: the rare close call that flips may not be among them.
    `noisiest` has the cases that were run, from the one that suffered most. Of an artifact that `is_clipped`, it is
    the louder inputs that have least to spare.
    """

    snr_db: float
    spare_db: float
    noisiest: tuple[Path, ...]
    doubtful: bool = False
    spares: tuple[float, ...] = ()
    is_clipped: bool = False

    @property
    def passes(self) -> bool:
        return self.spare_db >= 0


def statistics_for(job: Job) -> StatisticsByOutput:
    return statistics_in((*job.search, *job.calibration), job.meanings)


def predict(call: Call, job: Job, quota: Quota) -> Forecast:
    """Noise is judged on the search cases. Flipped labels are rare, so the calibration cases help to count them."""
    statistics, judged = statistics_for(job), len(search_cases(job))
    searched, decided = Fidelity(job.gate, statistics), Fidelity(job.gate, statistics)
    noises: dict[Path, float] = {}
    paths = (*job.search, *job.calibration)
    for number, case in enumerate(cases_within(paths, quota)):
        if number >= judged and not 0 < _count_decided(decided) < _ENOUGH_ROWS:
            break
        if (outputs := _answer(call, case)) is None:
            return Forecast(-MAX_SNR_DB, -MAX_SNR_DB, (paths[number],))
        decided.add(case, outputs)
        if number < judged:
            searched.add(case, outputs)
            noises[paths[number]] = noise_shares(statistics, [case], [outputs]).max()
    # Close calls cluster in some clips and not in others, so a few clips foretell them poorly, however many frames.
    caution = max(0.0, _ONE_SAMPLE_DB / judged**0.5 - MARGIN_DB)
    spares = {name: tally.spare_db(job.gate) for name, tally in searched.floats.items()}
    for name, tally in decided.floats.items():
        spares[name] = min(spares[name], _spare_of_decisions(tally, job.gate) - caution)
    for shortfall in decided.shortfalls():
        if shortfall.overrides_metric or shortfall.output not in decided.floats:
            spares[shortfall.output] = min(spares.get(shortfall.output, 0.0), _UNKNOWN_DB)
    noisiest, is_clipped = tuple(sorted(noises, key=noises.__getitem__, reverse=True)), False
    for stretched in (job.quieter, job.louder):
        beyond = _spare_beyond(call, stretched, job.gate, statistics)
        if min(beyond.values(), default=math.inf) < min(spares.values(), default=math.inf):
            noisiest, is_clipped = (*stretched[:2], *noisiest), stretched is job.louder
        spares = {name: min(spare, beyond.get(name, math.inf)) for name, spare in spares.items()}
    spare = min(spares.values(), default=MAX_SNR_DB) - float(job.options.get("margin_db", MARGIN_DB))
    has_flips = any(each.total for tally in decided.floats.values() for each in tally.decisions())
    doubtful = has_flips and _count_decided(decided) < _ENOUGH_ROWS and spare < _AMPLE_DB
    by_output = tuple(spares.get(name, math.inf) for name in case.outputs)
    return Forecast(searched.snr_db(), spare, noisiest, doubtful, by_output, is_clipped)


def _answer(call: Call, case: Case) -> Tensors | None:
    """The model's outputs, or None if one has the wrong shape."""
    outputs = dict(zip(case.outputs, call(case.inputs), strict=True))
    return outputs if all(outputs[name].shape == expected.shape for name, expected in case.outputs.items()) else None


def _count_decided(fidelity: Fidelity) -> int:
    """The rows of the output that has fewest, of those with decisions."""
    return min((tally.rows for tally in fidelity.floats.values() if tally.stats.meaning.decisions), default=0)


def _spare_beyond(call: Call, paths: Sequence[Path], gate: Gate, statistics: StatisticsByOutput) -> dict[str, float]:
    fidelity = Fidelity(gate, statistics)
    for case in map(read_case, paths):
        if outputs := _answer(call, case):
            fidelity.add(case, outputs)
    caution = _ONE_SAMPLE_DB / 2 / max(len(paths), 1) ** 0.5
    return {name: snr_db - gate.min_stretched_snr - caution for name, snr_db in fidelity.usual_snr_db().items()}


def _spare_of_decisions(tally: FloatTally, gate: Gate) -> float:
    spares = [_spare_of_neighbours(tally.neighbours, gate)] if tally.neighbours else []
    for decisions in tally.decisions():
        contests, share = decisions.contests()
        spares.append(_spare_before_flips(contests, _FLIP_SHARE * (1 - gate.min_agreement) * share))
        if loss := decisions.expected_loss():  # It grows in step with the error.
            spares.append(20 * math.log10(max(_EXPECTED_SHARE * (1 - gate.min_agreement), 1e-5) / loss))
    return min(spares, default=MAX_SNR_DB)


def _spare_of_neighbours(neighbours: NeighbourTally, gate: Gate) -> float:
    """Losses grow in step with the error, so several sizes of it give a steadier figure than the real one alone."""
    gains = np.array([0.5, 1.0, 1.5, -0.5, -1.0, -1.5])
    kept = [neighbours.kept(gain) for gain in gains]
    lost = sum(1 - each for each in kept if each is not None) / np.abs(gains).sum()
    allowed = _NEIGHBOUR_SHARE * (1 - least_neighbours(gate))
    return 20 * math.log10(max(allowed, 1e-4) / lost) if lost else MAX_SNR_DB


def _spare_before_flips(contests: Array, allowed: float) -> float:
    """The gain on the errors, in dB, at which the expected share of flipped rows reaches `allowed`.

    A count of actual flips would be 0 or 1 by luck. So an error of either sign counts, and near misses count in
    part. That is averaged with trying each error on every row's lead: steadier, but blind to close rows erring more.
    """
    if not len(contests):
        return MAX_SNR_DB
    lead, swing = contests.T
    leads, some = np.sort(lead), swing[:: 1 + len(swing) // _MOST_CONTESTS]
    with np.errstate(over="ignore", divide="ignore"):
        closest = np.sort(lead / swing)[:_MOST_CONTESTS]
        gains = 10 ** (_SPARES_DB / 20)
        own = [np.sum(1 / (1 + (closest / gain) ** 6)) / len(leads) for gain in gains]
        crossed = [np.searchsorted(leads, gain * some).mean() / len(leads) for gain in gains]
    return float(_SPARES_DB[np.mean([own, crossed], 0) / 2 <= max(allowed, 0.1 / len(leads))].max(initial=-40))


def noise_shares(statistics: StatisticsByOutput, cases: Sequence[Case], answers: Iterable[Tensors]) -> Array:
    """For each output, the power of its error over that of its signal. Those of independent causes add up."""
    fidelity, misshapen = Fidelity(Gate(), statistics, with_decisions=False), set()
    for case, outputs in zip(cases, answers, strict=True):
        fitting = {name: array for name, array in case.outputs.items() if outputs[name].shape == array.shape}
        misshapen |= case.outputs.keys() - fitting
        fidelity.add(Case(case.inputs, fitting), outputs)
    shares = fidelity.noise_shares() | dict.fromkeys(misshapen, 1.0)
    return np.nan_to_num([shares.get(name, 0.0) for name in cases[0].outputs], nan=1e20, posinf=1e20)
