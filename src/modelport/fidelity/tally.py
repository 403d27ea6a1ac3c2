"""Compare many calls with the source's, and hold the result to the lossy gate."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from modelport.core.fidelity import MAX_SNR_DB, Meaning, OutputFidelity, SampleFidelity, decibels
from modelport.core.gate import Gate
from modelport.core.tensors import Array, Case, Tensors, is_float
from modelport.fidelity.answers import as_rows, is_data
from modelport.fidelity.decisions import DecisionTally, OrderTally
from modelport.fidelity.neighbours import NEAREST, NeighbourTally
from modelport.fidelity.noise import NoiseTally
from modelport.fidelity.statistics import quietly
from modelport.fidelity.yardstick import Yardstick, Yardsticks, softmax

# How far under --min-snr a single sample may lie: all but one in fifty, and the very worst.
_MOST_SAMPLES_DB = 6.0
_WORST_SAMPLE_DB = 12.0
_FEW_SAMPLES = 0.02
# Where the decisions are held, the scores of a close call may move more.
_SCORES_DB = 5.0
_NAMED_SAMPLES = 3
# Neighbours are judged with their near ties, so this many times as many may be lost. By default that keeps 96.5% in
# the hold-out, which is 95% in a collection a few times as large and as crowded.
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
    def __init__(self, yardstick: Yardstick, with_decisions: bool) -> None:
        self.yardstick, meaning = yardstick, yardstick.meaning if with_decisions else Meaning()
        self.noise = NoiseTally(yardstick)
        after = yardstick.after_softmax if with_decisions else None
        self._after_softmax = NoiseTally(after) if after else None
        self.neighbours = NeighbourTally(meaning.axis) if "neighbours" in meaning.decisions else None
        self._decisions = [
            OrderTally(yardstick) if each == "order" else DecisionTally(each, yardstick)
            for each in meaning.decisions
            if each != "neighbours"
        ]

    def add(self, expected: Array, got: Array, inputs: Tensors, name: str) -> None:
        if not expected.size:
            return
        has_rows = self.yardstick.has_rows and expected.ndim > 0
        wanted, given = as_rows(expected, has_rows), as_rows(got, has_rows)
        data = is_data(wanted, inputs)
        self.noise.add(wanted, given, data, name)
        if self._after_softmax:
            ours, theirs = (
                softmax(np.where(data, rows, np.nan), self.yardstick.meaning.axis) for rows in (given, wanted)
            )
            self._after_softmax.add(theirs, ours, data, name)
        for tally in self._decisions:
            tally.add(wanted, given, data)
        if self.neighbours:
            self.neighbours.add(wanted, given, data)

    @property
    def rows(self) -> int:
        """A frame or a token counts as a row where a class is chosen for each."""
        return max([len(self.noise.names), *(each.total for each in self._decisions if each.decision == "class")])

    def decisions(self) -> list[DecisionTally]:
        for tally in self._decisions:
            if isinstance(tally, OrderTally):
                tally.finish()
        return self._decisions

    def _views(self) -> list[NoiseTally]:
        """Logits count by themselves or by their probabilities, whichever is closer: most of them decide nothing."""
        return [self.noise, *filter(None, [self._after_softmax])]

    def snr_db(self) -> tuple[float, str]:
        """With the words for where that is."""
        return min((self.noise.plain_snr_db, ""), max(view.snr_db() for view in self._views()))

    def samples(self) -> list[SampleFidelity]:
        """The worst first."""
        shares = np.min([view.row_shares() for view in self._views()], 0)
        return [SampleFidelity(self.noise.names[row], decibels(1, shares[row])) for row in np.argsort(-shares)]

    def sample_limits(self, gate: Gate) -> Iterator[tuple[int, float]]:
        """A place among the samples, counted from the worst, and the SNR that it has to have."""
        least = gate.min_snr - _SCORES_DB * self.yardstick.meaning.is_certain
        if count := len(self.noise.names):
            yield 0, least - _WORST_SAMPLE_DB
            yield int(_FEW_SAMPLES * count), least - _MOST_SAMPLES_DB

    def spare_db(self, gate: Gate) -> float:
        """How far the noise may rise before a check of the SNR fails."""
        samples = self.samples()
        by_sample = [samples[place].snr_db - least for place, least in self.sample_limits(gate)]
        return min([self.snr_db()[0] - gate.min_snr, *by_sample])


class Fidelity:
    """Feed it each call with `add`; shapes must already match. Carried state is left out.

    An output with no yardstick has its error set against its values, and no decisions.
    """

    def __init__(self, gate: Gate, yardsticks: Yardsticks | None = None, with_decisions: bool = True) -> None:
        self._gate, self._yardsticks, self._with_decisions = gate, yardsticks or {}, with_decisions
        self.floats: dict[str, FloatTally] = {}
        self._integers: dict[str, Array] = {}  # How many are the same, of how many.
        self._names: dict[str, None] = {}

    def add(self, case: Case, outputs: Tensors, name: str = "a sample") -> None:
        for output, expected in case.outputs.items():
            yardstick = self._yardsticks.get(output, Yardstick())
            if yardstick.meaning.is_state:
                continue
            self._names[output] = None
            if is_float(expected):
                if output not in self.floats:
                    self.floats[output] = FloatTally(yardstick, self._with_decisions)
                with quietly():
                    self.floats[output].add(expected, outputs[output], case.inputs, name)
            else:
                counts = np.array([np.count_nonzero(expected == outputs[output]), expected.size])
                self._integers[output] = self._integers.get(output, 0) + counts

    def outputs(self) -> tuple[OutputFidelity, ...]:
        with quietly():
            return tuple(map(self._describe, self._names))

    def _describe(self, name: str) -> OutputFidelity:
        if name in self._integers:
            same, count = self._integers[name]
            return OutputFidelity(name, agreement=float(same / count) if count else None)
        tally = self.floats[name]
        noise, is_finite = tally.noise, math.isfinite(tally.noise.rms_error)
        agreements = [each.agreement() for each in tally.decisions()]
        return OutputFidelity(
            name,
            tally.snr_db()[0],
            noise.max_error if is_finite else None,
            min((each for each in agreements if each is not None), default=None),
            noise.rms_error if is_finite else None,
            tally.yardstick.meaning.decisions,
            tally.neighbours.kept() if tally.neighbours else None,
            tuple(each for each in tally.samples()[:_NAMED_SAMPLES] if each.snr_db < MAX_SNR_DB),
        )

    def snr_db(self) -> float:
        """The worst float output's signal-to-noise ratio."""
        return min((tally.snr_db()[0] for tally in self.floats.values()), default=MAX_SNR_DB)

    def usual_snr_db(self) -> dict[str, float]:
        """For each float output, that of the median sample."""
        with quietly():
            by_output = {name: [each.snr_db for each in tally.samples()] for name, tally in self.floats.items()}
        return {name: float(np.median(each)) for name, each in by_output.items() if each}

    def noise_shares(self) -> dict[str, float]:
        """For each output, one figure for its error. Those of independent causes add up."""
        wrong = {name: float(1 - same / count) if count else 0.0 for name, (same, count) in self._integers.items()}
        with quietly():
            return wrong | {name: tally.noise.share() for name, tally in self.floats.items()}

    def shortfall(self) -> str | None:
        """Why the lossy gate is missed, or None if it is met."""
        return next((each.text for each in self.shortfalls()), None)

    def shortfalls(self) -> tuple[Shortfall, ...]:
        gate, found = self._gate, []
        with quietly():
            for name in self._names:
                tally = self.floats.get(name)
                for decisions in tally.decisions() if tally else ():
                    if lost := decisions.lost_class(max(1 - gate.min_agreement, gate.max_drop or 0)):
                        found.append(Shortfall(name, f'output "{name}" {lost}', overrides_metric=True))
                texts = self._float_shortfalls(tally) if tally else self._disagreement(self._describe(name).agreement)
                found += [Shortfall(name, f'output "{name}" {text}') for text in texts]
        return tuple(sorted(found, key=lambda each: not each.overrides_metric))

    def _float_shortfalls(self, tally: FloatTally) -> Iterator[str]:
        gate, rows = self._gate, tally.samples()
        snr_db, where = tally.snr_db()
        if snr_db < gate.min_snr:
            yield f"has {snr_db:.1f} dB SNR{where}; the gate asks for {gate.min_snr:g}"
        for decisions in tally.decisions():
            yield from self._disagreement(decisions.agreement(), _WHAT[decisions.decision])
        for place, least in tally.sample_limits(gate):
            if rows[place].snr_db < least:
                count = sum(each.snr_db < least for each in rows)
                yield (
                    f"is under {least:g} dB SNR on {count} of {len(rows)} samples; "
                    f"the worst is {rows[0].name}, at {rows[0].snr_db:.1f}"
                )
        kept = tally.neighbours.kept() if tally.neighbours else None
        if kept is not None and kept < (least := least_neighbours(gate)):
            yield f"keeps {kept:.1%} of the {NEAREST} nearest neighbours; the gate asks for {least:.1%}"

    def _disagreement(self, agreement: float | None, what: str = "of rows") -> Iterator[str]:
        least = self._gate.min_agreement
        if agreement is not None and agreement < least:
            yield f"agrees with the source on {agreement:.1%} {what}; the gate asks for {least:.1%}"
