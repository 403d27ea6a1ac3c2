"""Compare many calls with the source's, and hold the result to the lossy gate."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from modelport.build.core.fidelity import Meaning, OutputFidelity, SampleFidelity
from modelport.build.reference.outputs.answers import as_rows, is_real
from modelport.build.reference.outputs.decisions import DecisionTally, OrderTally
from modelport.build.reference.outputs.missing import quietly
from modelport.build.reference.outputs.statistics import OutputStatistics, StatisticsByOutput, softmax
from modelport.build.verify.integers import IntegerTally
from modelport.build.verify.neighbours import NEAREST, NeighbourTally
from modelport.build.verify.noise import NoiseTally
from modelport.runtime.core.channels import outlier_level
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Array, Case, Tensors, is_float
from modelport.runtime.core.tolerance import FILL_TOLERANCE, MAX_SNR_DB, decibels

# How far under --min-snr a single sample may lie: all but one in fifty, and the very worst.
_MOST_SAMPLES_DB = 6.0
_WORST_SAMPLE_DB = 12.0
_FEW_SAMPLES = 0.02
# Where the decisions are held, the scores of a close call may move more.
_SCORES_DB = 5.0
_LONG_EMBEDDING = 64
_EMBEDDING_CHANNEL_DB = 6.0
_NAMED_SAMPLES = 3
# Neighbours are judged with their near ties, so this many times as many may be lost. By default that keeps 96.5% in
# the hold-out, which is 95% in a collection a few times as large and as dense.
_NEIGHBOURS_PER_DECISION = 3.5
_WHAT = {
    "class": "of rows",
    "position": "of the positions that score highest",
    "threshold": "of the scores above the threshold",
    "order": "of the order of rows",
}


@dataclass(frozen=True)
class Shortfall:
    """With `--max-drop`, the task metric decides for the outputs that it describes, unless this `overrides_metric`."""

    output: str
    text: str
    overrides_metric: bool = False


def least_neighbours(gate: Gate) -> float:
    return 1 - _NEIGHBOURS_PER_DECISION * (1 - gate.min_agreement)


class FloatTally:
    """One float output's tally. If its statistics have stricter ones, so has the tally, and `views` are both."""

    def __init__(self, stats: OutputStatistics, with_decisions: bool) -> None:
        self.stats, meaning = stats, stats.meaning if with_decisions else Meaning()
        self.noise = NoiseTally(stats)
        after = stats.after_softmax if with_decisions else None
        self._after_softmax = NoiseTally(after) if after else None
        has_neighbours = "neighbours" in meaning.decisions and stats.outlier_level is None
        self.neighbours = NeighbourTally(meaning.axis) if has_neighbours else None
        kinds = [each for each in meaning.decisions if each != "neighbours"]
        self._decisions = [OrderTally(stats) if each == "order" else DecisionTally(each, stats) for each in kinds]
        self._stricter = FloatTally(stats.stricter, with_decisions) if stats.stricter else None

    @property
    def views(self) -> list[FloatTally]:
        return [self, *filter(None, [self._stricter])]

    def add(self, expected: Array, got: Array, inputs: Tensors, name: str) -> None:
        if not expected.size:
            return
        if self._stricter:
            self._stricter.add(expected, got, inputs, name)
        stats = self.stats
        has_rows = stats.has_rows and expected.ndim > 0
        wanted, given = as_rows(expected, has_rows), as_rows(got, has_rows)
        counted = np.isfinite(wanted) if stats.outlier_level is None else is_real(wanted, inputs)
        signal, noisy, data = self._without_fills(wanted, given, counted)
        self.noise.add(signal, noisy, data, name)
        if self._after_softmax:
            ours, theirs = (softmax(np.where(counted, rows, np.nan), stats.meaning.axis) for rows in (given, wanted))
            has_data = data.any(tuple(range(1, data.ndim)), keepdims=True)
            self._after_softmax.add(theirs, ours, counted & has_data, name)
        for tally in self._decisions:
            tally.add(wanted, given, counted)
        if self.neighbours:
            self.neighbours.add(wanted, given, is_real(wanted, inputs))

    def _without_fills(self, wanted: Array, given: Array, counted: Array) -> tuple[Array, Array, Array]:
        """A fill that both sides give is no data. One that the artifact misses is all error, and no signal."""
        stats = self.stats
        if stats.outlier_level is not None:
            return wanted, given, counted & (np.abs(wanted) < stats.outlier_level)
        if stats.fills:
            is_fill = np.isin(wanted, stats.fills)
        elif stats.mean.ndim:
            return wanted, given, counted
        else:  # Nothing is known but this call.
            is_fill = counted & (np.abs(wanted) >= outlier_level(wanted))
        shift = np.where(is_fill, wanted - stats.median.mean(), 0)
        is_shared = is_fill & np.isclose(given, wanted, rtol=FILL_TOLERANCE, atol=0)
        return wanted - shift, given - shift, counted & ~is_shared

    @property
    def rows(self) -> int:
        """A frame or a token counts as a row where a class is chosen for each."""
        return max([len(self.noise.names), *(each.total for each in self._decisions if each.decision == "class")])

    def decisions(self) -> list[DecisionTally]:
        for tally in self._decisions:
            if isinstance(tally, OrderTally):
                tally.finish()
        return self._decisions + (self._stricter.decisions() if self._stricter else [])

    def _readings(self) -> list[NoiseTally]:
        """Logits count by themselves or by their probabilities, whichever is closer: most of them decide nothing."""
        return [self.noise, *filter(None, [self._after_softmax])]

    def snr_db(self) -> tuple[float, str]:
        """The least SNR, with the words for where that is."""
        found = [(self.noise.plain_snr_db, ""), max(each.snr_db() for each in self._readings())]
        found += [] if self._channel_slack_db else [self.noise.worst_channel()]
        return min(found + ([self._stricter.snr_db()] if self._stricter else []))

    @property
    def _channel_slack_db(self) -> float:
        """A long embedding is read as a whole."""
        is_long = len(self.stats.bands) >= _LONG_EMBEDDING
        return _EMBEDDING_CHANNEL_DB * (is_long and self.stats.meaning.decisions == ("neighbours",))

    def least_channel_db(self, gate: Gate) -> float:
        return gate.min_snr - self._channel_slack_db

    def samples(self) -> list[SampleFidelity]:
        """Each sample's SNR, the worst first."""
        shares = np.min([view.row_shares() for view in self._readings()], 0)
        return [SampleFidelity(self.noise.names[row], decibels(1, shares[row])) for row in np.argsort(-shares)]

    def sample_limits(self, gate: Gate) -> Iterator[tuple[int, float]]:
        """A place among the samples, counted from the worst, and the SNR that it has to have."""
        least = gate.min_snr - _SCORES_DB * self.stats.meaning.is_certain
        if count := len(self.noise.names):
            yield 0, least - _WORST_SAMPLE_DB
            yield int(_FEW_SAMPLES * count), least - _MOST_SAMPLES_DB

    def spare_db(self, gate: Gate) -> float:
        """How far the noise may rise before a check of the SNR fails."""
        samples = self.samples()
        by_sample = [samples[place].snr_db - least for place, least in self.sample_limits(gate)]
        spares = [self.snr_db()[0] - gate.min_snr, self.noise.worst_channel()[0] - self.least_channel_db(gate)]
        return min([*spares, *by_sample, *([self._stricter.spare_db(gate)] if self._stricter else [])])


class Fidelity:
    """Feed it each call with `add`; shapes must already match. Carried state is left out.

    An output with no statistics has its error set against its values, and no decisions.
    """

    def __init__(self, gate: Gate, statistics: StatisticsByOutput | None = None, with_decisions: bool = True) -> None:
        self._gate, self._statistics, self._with_decisions = gate, statistics or {}, with_decisions
        self.floats: dict[str, FloatTally] = {}
        self._integers: dict[str, IntegerTally] = {}
        self._evidence: dict[str, IntegerTally] = {}
        self._names: dict[str, None] = {}

    def add(self, case: Case, outputs: Tensors, name: str = "a sample") -> None:
        for output, expected in case.outputs.items():
            stats = self._statistics.get(output, OutputStatistics())
            if stats.meaning.is_state:
                continue
            self._names[output] = None
            if is_float(expected):
                if output not in self.floats:
                    self.floats[output] = FloatTally(stats, self._with_decisions)
                with quietly():
                    self.floats[output].add(expected, outputs[output], case.inputs, name)
            else:
                self._integers.setdefault(output, IntegerTally()).add(expected, outputs[output])

    def add_evidence(self, case: Case, outputs: Tensors) -> None:
        """More rows like the samples. An integer shows nothing of how close its call was, so only a count can tell."""
        for output in self._integers:
            self._evidence.setdefault(output, IntegerTally()).add(case.outputs[output], outputs[output])

    def outputs(self) -> tuple[OutputFidelity, ...]:
        with quietly():
            return tuple(map(self._describe, self._names))

    def _describe(self, name: str) -> OutputFidelity:
        if name in self._integers:
            return OutputFidelity(name, agreement=self._integers[name].agreement())
        tally = self.floats[name]
        noise, is_finite = tally.noise, math.isfinite(tally.noise.rms_error)
        agreements = [each.agreement() for each in tally.decisions()]
        return OutputFidelity(
            name,
            tally.snr_db()[0],
            noise.max_error if is_finite else None,
            min((each for each in agreements if each is not None), default=None),
            noise.rms_error if is_finite else None,
            tally.stats.meaning.decisions,
            tally.neighbours.kept() if tally.neighbours else None,
            tuple(each for each in tally.samples()[:_NAMED_SAMPLES] if each.snr_db < MAX_SNR_DB),
        )

    def snr_db(self) -> float:
        """The worst float output's signal-to-noise ratio."""
        return min((tally.snr_db()[0] for tally in self.floats.values()), default=MAX_SNR_DB)

    def usual_snr_db(self) -> dict[str, float]:
        """For each float output, the SNR of the median sample."""
        with quietly():
            medians = {
                name: [np.median([row.snr_db for row in rows]) for view in tally.views if (rows := view.samples())]
                for name, tally in self.floats.items()
            }
        return {name: float(min(each)) for name, each in medians.items() if each}

    def noise_shares(self) -> dict[str, float]:
        """For each output, one figure for its error. Those of independent causes add up."""
        wrong = {name: tally.wrong_share for name, tally in self._integers.items()}
        with quietly():
            return wrong | {name: tally.views[-1].noise.share() for name, tally in self.floats.items()}

    def shortfall(self) -> str | None:
        """Why the lossy gate is missed, or None if it is met."""
        return next((each.text for each in self.shortfalls()), None)

    def shortfalls(self) -> tuple[Shortfall, ...]:
        gate, found = self._gate, []
        allowed = max(1 - gate.min_agreement, gate.max_drop or 0)
        with quietly():
            for name in self._names:
                if tally := self.floats.get(name):
                    lost = [each.lost_class(allowed) for each in tally.decisions()]
                    texts = list(self._float_shortfalls(tally))
                else:
                    lost = [self._integers[name].lost_value(allowed)]
                    texts = list(self._integer_shortfalls(name))
                found += [Shortfall(name, f'output "{name}" {text}', overrides_metric=True) for text in lost if text]
                found += [Shortfall(name, f'output "{name}" {text}') for text in texts]
        return tuple(sorted(found, key=lambda each: not each.overrides_metric))

    def plain_shortfalls(self) -> tuple[Shortfall, ...]:
        """Only those of a whole output against its values as they are, which hold for any kind of input."""
        least, figures = self._gate.min_snr, {name: tally.noise.plain_snr_db for name, tally in self.floats.items()}
        return tuple(
            Shortfall(name, f'output "{name}" has {snr_db:.1f} dB SNR; the gate asks for {least:g}')
            for name, snr_db in figures.items()
            if snr_db < least
        )

    def _float_shortfalls(self, tally: FloatTally) -> Iterator[str]:
        gate, least = self._gate, self._gate.min_agreement
        snr_db, where = tally.snr_db()
        if snr_db < gate.min_snr:
            yield f"has {snr_db:.1f} dB SNR{where}; the gate asks for {gate.min_snr:g}"
        for decisions in tally.decisions():
            yield from self._disagreement(decisions.agreement(), _WHAT[decisions.decision])
        for view in tally.views:
            yield from self._uneven(view)
        kept = tally.neighbours.kept() if tally.neighbours else None
        if kept is not None and kept < (asked := least_neighbours(gate)):
            yield f"keeps {kept:.1%} of the {NEAREST} nearest neighbours; the gate asks for {asked:.1%}"
        for decisions in tally.decisions():
            if (expected := 1 - decisions.expected_loss()) < least:
                yield (
                    f"can be expected to agree on only {expected:.1%} {_WHAT[decisions.decision]}, going by its errors "
                    f"and the source's close calls; the gate asks for {least:.1%}"
                )

    def _integer_shortfalls(self, name: str) -> Iterator[str]:
        least, tally = self._gate.min_agreement, self._integers[name]
        yield from self._disagreement(tally.agreement())
        evidence = self._evidence.get(name)
        yield from filter(None, (each.lost_column(1 - least) for each in (tally, evidence) if each))
        if evidence:
            yield from self._disagreement(evidence.agreement(), "of the rows of larger batches")
        elif (expected := 1 - tally.expected_loss()) < least:
            yield (
                f"can be expected to agree on only {expected:.1%} of rows, going by so few; "
                f"the gate asks for {least:.1%}"
            )

    def _uneven(self, tally: FloatTally) -> Iterator[str]:
        """Channels and samples that are much worse than the whole."""
        gate, rows = self._gate, tally.samples()
        snr_db, where = tally.noise.worst_channel()
        if snr_db < (least := tally.least_channel_db(gate)):
            yield f"has {snr_db:.1f} dB SNR{where}; the gate asks for {least:g}"
        for place, least in tally.sample_limits(gate):
            if rows[place].snr_db < least:
                count = sum(each.snr_db < least for each in rows)
                yield (
                    f"is under {least:g} dB SNR on {count} of {len(rows)} samples; "
                    f"the worst is {rows[0].name}, at {rows[0].snr_db:.1f}"
                )

    def _disagreement(self, agreement: float | None, what: str = "of rows") -> Iterator[str]:
        least = self._gate.min_agreement
        if agreement is not None and agreement < least:
            yield f"agrees with the source on {agreement:.1%} {what}; the gate asks for {least:.1%}"
