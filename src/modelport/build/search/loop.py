"""The policy of a run: what is built, timed and verified next, and when to stop.

An exact artifact comes first. After that, the candidate that might yet measure least always takes the next stage:
draft, real artifact, verdict. So the slow stages are spent only on what can still win.
"""

import contextlib
from collections.abc import Iterable
from typing import Protocol

from modelport.build.core.budget import Budget
from modelport.build.core.plan import Plan
from modelport.build.search.agenda import REACH, Agenda
from modelport.build.search.candidate import CandidateState, Stage
from modelport.build.verify.verdict import PASSED, USABLE, Verdict
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.progress import Progress

LEAST_GAIN = 1.05
# Two that are this close, but were each timed against a third, are timed against each other. On a shared machine, a
# ratio can move that far within a minute.
_DOUBTFUL = 1.4
_CLEAR_WIN = 1.3
_FALLBACK_GAIN = 1.3  # A fallback seldom runs, and a second exact artifact takes as long to verify as the first.
_CLOSE = 1.15  # The finalists within this of the leader get a rematch.


class Proposer(Protocol):
    def search_plans(self) -> Iterable[Plan]:
        """The plans in the order of their rank, going by all that is known now."""

    def tunings(self, leader: Plan) -> Iterable[Plan]:
        """The leader with other runtime options."""

    def export_plan(self, format: str, precision: str) -> Plan: ...


class SearchLoop:
    def __init__(self, agenda: Agenda, proposer: Proposer, budget: Budget, progress: Progress) -> None:
        self._agenda, self._proposer, self._budget, self._progress = agenda, proposer, budget, progress
        self._request = agenda.request

    def export(self) -> list[CandidateState]:
        """Build exactly what was asked for, or nothing."""
        kept: list[CandidateState] = []
        for format in self._request.formats:
            for precision in self._request.precisions or ("fp32",):
                # The base comes first, since it tells the planner what kind of model this is.
                self._find_base(self._proposer.export_plan(format, precision), Stage.DECIDED)
                candidate = self._agenda.candidate(self._proposer.export_plan(format, precision))
                self._bring_to(candidate, Stage.DECIDED)
                self._emulate(candidate)
                if candidate.status in PASSED:
                    self._time(candidate, kept[0] if kept and kept[0].measure else None)
                kept.append(candidate)
                self._rest(kept[0])
        return kept if all(candidate.status in USABLE for candidate in kept) else []

    def decide(self, plan: Plan, is_kept: bool = True) -> CandidateState:
        """Build and verify this one, whatever its speed. One that `is_kept` has to pass on the run's platform too."""
        candidate = self._agenda.candidate(plan)
        self._bring_to(candidate, Stage.DECIDED)
        if is_kept:
            self._emulate(candidate)
        self._rest(self._pacer(), candidate)
        return candidate

    def optimize(self) -> list[CandidateState]:
        """The winner, and then the others to keep. Where the platform rejects one, the search goes on without it."""
        self._search()
        while waiting := [each for each in self._agenda.to_keep() if each.awaits_emulator]:
            measure = waiting[0].measure
            self._emulate(waiting[0])
            self._rest(self._pacer())
            if waiting[0].status not in PASSED or waiting[0].measure != measure:
                self._search()
        for candidate in list(self._agenda.candidates.values()):
            if candidate.stage is not Stage.DECIDED:
                candidate.settle(Verdict("skipped", self._why_passed_over(candidate)))
        return self._agenda.to_keep()

    def _search(self) -> None:
        if not self._agenda.exact_leader:
            self._find_exact()
        while candidate := self._choose():
            self._advance(candidate)
            self._rest(self._pacer(), candidate)
        self._rematch()

    def _emulate(self, candidate: CandidateState) -> None:
        """An emulator is slow, so it gets only what is to be kept. The candidate may then take another route."""
        if candidate.awaits_emulator and candidate.status in PASSED:
            candidate.awaits_emulator, candidate.stage = False, Stage.BUILT
            self._bring_to(candidate, Stage.DECIDED)

    def _find_exact(self) -> None:
        for plan in self._proposer.search_plans():
            if plan.is_exact and self._agenda.is_worth_having(plan):
                candidate = self._agenda.candidate(plan)
                self._bring_to(candidate, Stage.DECIDED)
                self._rest(candidate)
                if self._agenda.exact_leader:
                    self._progress(f"{candidate.name} is verified. Looking for something better")
                    return

    def _choose(self) -> CandidateState | None:
        """Tuning waits until nothing else is left, since it is only worth doing for the winner."""
        leader = self._agenda.leader
        promising = self._promising(self._proposer.search_plans())
        if leader and not promising:
            promising = self._promising(self._proposer.tunings(leader.plan))
        if not promising:
            return None
        first = promising[0]
        started = next((each for each in promising if each.stage is not Stage.PLANNED), None)
        if started and self._budget.spare < first.seconds_to_finish() + started.seconds_to_finish():
            return started  # One finished candidate is worth more than two drafts.
        return first

    def _promising(self, plans: Iterable[Plan]) -> list[CandidateState]:
        still_open = self._agenda.still_open(plans)
        found = [each for each in still_open if self._could_gain(each) or self._is_doubtful(each)]
        unbuilt = {each.name for each in found if each.stage < Stage.BUILT}
        return sorted(found, key=lambda each: (each.plan.waits_for in unbuilt, each.hope))

    def _target(self, candidate: CandidateState) -> CandidateState | None:
        """The candidate that this one has to beat. An exact one at hand is worth verifying as a better fallback too."""
        leader, exact = self._agenda.leader, self._agenda.exact_leader
        is_at_hand = candidate.stage is not Stage.PLANNED
        if candidate.plan.is_exact and (is_at_hand or leader is None):
            return exact
        return leader

    def _behind(self, candidate: CandidateState) -> float:
        target = self._target(candidate)
        return candidate.hope / target.measure if target else 0.0

    def _least_gain(self, candidate: CandidateState) -> float:
        leader = self._agenda.leader
        if leader is None or self._target(candidate) is leader or candidate.hope * LEAST_GAIN <= leader.measure:
            return LEAST_GAIN
        return _FALLBACK_GAIN

    def _could_gain(self, candidate: CandidateState) -> bool:
        return (
            self._request.thorough
            or self._behind(candidate) * self._least_gain(candidate) <= 1
            or self._could_contend(candidate)
        )

    def _could_contend(self, candidate: CandidateState) -> bool:
        """Whether it may yet be the best of its kind, and so near the leader that it could win on another machine."""
        request, leader = self._request, self._agenda.leader
        if not (request.serves_elsewhere and leader and self._agenda.is_wanted(candidate.plan)):
            return False
        best = self._agenda.best_of_kind(candidate.plan)
        is_best = best is None or candidate.hope * LEAST_GAIN <= best.measure
        return request.objective != "size" and is_best and candidate.hope < REACH * leader.measure

    def _is_doubtful(self, candidate: CandidateState) -> bool:
        is_timed = candidate.stage is not Stage.PLANNED and self._request.objective != "size"
        is_indirect = self._target(candidate) is self._pacer() is not candidate.rival
        return is_timed and is_indirect and self._behind(candidate) < _DOUBTFUL

    def _advance(self, candidate: CandidateState) -> None:
        self._note_leader()
        is_affordable = not self._budget.is_met or self._budget.spare >= candidate.seconds_to_finish()
        is_clear_winner = self._is_clear_winner(candidate)
        if not (is_affordable or candidate.plan.obstacle or is_clear_winner):
            candidate.settle(Verdict("skipped", f"the budget of {self._budget.seconds:g} s ran out"))
        elif not self._could_gain(candidate):
            self._time(candidate, self._pacer())
        elif candidate.stage is Stage.PLANNED and candidate.plan.has_draft and not self._request.thorough:
            self._bring_to(candidate, Stage.DRAFTED)
        else:
            with self._budget.waived() if is_clear_winner else contextlib.nullcontext():
                self._bring_to(candidate, Stage.DECIDED if candidate.stage is Stage.BUILT else Stage.BUILT)
        self._note_leader()

    def _is_clear_winner(self, candidate: CandidateState) -> bool:
        """Whether it, or its draft, was timed so far ahead of the leader that its verdict is worth an overrun."""
        leader = self._agenda.leader
        is_timed = candidate.stage is not Stage.PLANNED and candidate.measure > 0
        is_ahead = leader is not None and candidate.hope * _CLEAR_WIN <= leader.measure
        return is_timed and is_ahead and self._agenda.is_wanted(candidate.plan)

    def _note_leader(self) -> None:
        if self._agenda.leader:
            self._budget.mark_met()

    def _bring_to(self, candidate: CandidateState, stage: Stage) -> None:
        if candidate.stage >= stage:
            return
        plan = candidate.plan
        if plan.obstacle:
            candidate.settle(Verdict("skipped", plan.obstacle))
            return
        base = self._find_base(plan, max(stage, Stage.BUILT))
        if plan.bases and base is None:
            last = self._agenda.candidate(plan.bases[-1])
            candidate.settle(Verdict("skipped", f"{last.name}, which it is built from, is {last.status}"))
            return
        if stage is Stage.DECIDED:
            candidate.verify(base)
        else:
            candidate.build(base, draft=stage is Stage.DRAFTED)
        if candidate.stage is not Stage.DECIDED:
            candidate.stage = stage
        is_alive = candidate.stage is not Stage.DECIDED or candidate.status in PASSED
        if self._request.search and is_alive and not candidate.measure and self._agenda.is_worth_having(plan):
            self._time(candidate, self._pacer())

    def _find_base(self, plan: Plan, stage: Stage) -> CandidateState | None:
        """A base is verified only when the candidate that starts from it is."""
        passing = PASSED if self._request.check else USABLE
        for base in map(self._agenda.candidate, plan.bases):
            self._bring_to(base, stage)
            if base.stage is not Stage.DECIDED or base.status in passing:
                return base
        return None

    def _pacer(self) -> CandidateState | None:
        """The candidate that the others are timed against."""
        return self._agenda.leader or self._agenda.exact_leader

    def _time(self, candidate: CandidateState, rival: CandidateState | None, rematch: bool = False) -> None:
        try:
            candidate.time(rival, rematch)
        except StepError as error:
            candidate.settle(Verdict("failed", f"it failed while being timed: {error}"))
        candidate.rival = rival
        if candidate.stage is Stage.DRAFTED:
            candidate.draft_measure = candidate.measure

    def _rematch(self) -> None:
        if self._request.objective == "size" or not (finalists := self._agenda.finalists()):
            return
        leader, *others = finalists
        # Variants of one artifact would take both places.
        best_of_kind = {(each.plan.format, each.plan.precision): each for each in reversed(others)}
        for rival in sorted(best_of_kind.values(), key=lambda each: each.cost)[:2]:
            if rival.cost < _CLOSE * leader.cost and self._budget.spare + self._budget.closing > 0:
                self._time(rival, leader, rematch=True)
                self._rest(leader)

    def _rest(self, *active: CandidateState | None) -> None:
        """Free idle candidates, since memory must not grow with their number."""
        for candidate in self._agenda.candidates.values():
            if candidate not in active:
                candidate.rest()

    def _why_passed_over(self, candidate: CandidateState) -> str:
        target, behind = self._target(candidate), self._behind(candidate)
        if target is None or not behind:
            return "not tried: nothing that it leads to could win"
        word = "the size" if self._request.objective == "size" else "the time"
        start = {
            Stage.PLANNED: "not tried: at best it would take",
            Stage.DRAFTED: "dropped before verification: its draft takes",
            Stage.BUILT: "dropped before verification: it takes",
        }
        if candidate.stage is Stage.DRAFTED and candidate.hope > 1.02 * candidate.measure:
            start[Stage.DRAFTED] = "dropped before calibration: within the gate, it would at best take"
        ending = f", and has to gain {self._least_gain(candidate) - 1:.0%}" if behind < 1.02 else ""
        return f"{start[candidate.stage]} {behind:.2f}× {word} of {target.name}{ending}"
