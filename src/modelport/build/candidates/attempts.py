"""What came of trying one route for one entry, and what to tell the user when none of them worked."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from modelport.build.candidates.steps import Stored
from modelport.build.core.plan import Move, Route
from modelport.build.core.table import Step, records
from modelport.build.verify.verdict import USABLE, Verdict

_ALIKE = 2.0


@dataclass(frozen=True)
class RouteAttempt:
    """One route, tried for one entry. With no `verdict`, the artifact was only built and found to run."""

    entry: str
    route: Route
    stored: Stored | None
    verdict: Verdict | None

    @property
    def is_usable(self) -> bool:
        return self.verdict is None or self.verdict.status in USABLE

    @property
    def is_declined(self) -> bool:
        return self.verdict is not None and self.verdict.status == "skipped"

    def __str__(self) -> str:
        return " + ".join(map(str, self.route))


def with_mend(attempt: RouteAttempt) -> Route | None:
    """The same route with a step that may repair its kind of miss, unless it has that step already."""
    mismatch, route, steps = attempt.verdict and attempt.verdict.mismatch, attempt.route, records(Step)
    if not mismatch or mismatch.raised or mismatch.is_by_a_hair:
        return None
    for step in steps.values():
        is_fit = mismatch.probe.kind in step.mends and step.takes == steps[route[0].step].gives
        if is_fit and Move(step.name) not in route:
            return (route[0], Move(step.name), *route[1:])
    return None


def point_to_rounding(attempts: Sequence[RouteAttempt]) -> bool:
    """Whether two routes miss by a hair, in the same place and by about as much. A third would do no better."""
    near = [each.verdict.mismatch for each in attempts if each.verdict and each.verdict.near_miss]
    errors = [(each.probe, each.output, each.error) for each in near if each and each.error]
    return any(
        (probe, output) == other[:2] and 1 / _ALIKE < error / other[2] < _ALIKE
        for number, (probe, output, error) in enumerate(errors)
        for other in errors[:number]
    )


def most_telling(attempts: Sequence[RouteAttempt]) -> RouteAttempt:
    """The attempt to report. What still fails after the fullest repair is what the user has to change."""
    tried = [each for each in attempts if not each.is_declined] or attempts
    if tried[0].verdict and tried[0].verdict.status == "failed":
        return next((each for each in reversed(tried) if each.route and each.route[0].is_telling), tried[0])
    return tried[0]


def with_the_others(verdict: Verdict, told: RouteAttempt, attempts: Sequence[RouteAttempt]) -> Verdict:
    """A line for each other route that was tried."""
    others = [each for each in attempts if each is not told and each.is_declined == told.is_declined]
    lines = [
        f"\n  Also tried {each}: {str(each.verdict.reason).splitlines()[0][:160]}" for each in others if each.verdict
    ]
    return dataclasses.replace(verdict, reason=f"{verdict.reason}{''.join(lines)}")
