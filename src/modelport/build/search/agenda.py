"""The candidates of one run: which are still open, which the user would take, and which leads."""

import dataclasses
from collections.abc import Callable, Iterable

from modelport.build.core.plan import Plan
from modelport.build.core.request import Request
from modelport.build.search.candidate import CandidateState, Stage
from modelport.build.search.fallback import choose_fallback

REACH = 2.0  # Another CPU can overturn a lead like this between two kinds of artifact.
_MOST_CONTENDERS = 3


class Agenda:
    def __init__(self, request: Request, make: Callable[[Plan], CandidateState]) -> None:
        self.request, self._make = request, make
        self.candidates: dict[str, CandidateState] = {}

    def candidate(self, plan: Plan) -> CandidateState:
        if plan.name not in self.candidates:
            self.candidates[plan.name] = self._make(self._for_objective(plan))
        return self.candidates[plan.name]

    def _for_objective(self, plan: Plan) -> Plan:
        if self.request.objective != "throughput" or plan.on_gpu or plan.is_interim:
            return plan
        return dataclasses.replace(plan, options={"streams": self.request.threads} | plan.options)

    def still_open(self, plans: Iterable[Plan]) -> list[CandidateState]:
        """Those of these plans that are worth having and have no verdict, each with what is now expected of it."""
        found = []
        for plan in filter(self.is_worth_having, plans):
            candidate = self.candidate(plan)
            if candidate.stage is Stage.PLANNED:
                candidate.plan = self._for_objective(plan)
            elif candidate.stage is Stage.DRAFTED:
                candidate.plan = dataclasses.replace(candidate.plan, best_case=plan.best_case)
            if candidate.stage is not Stage.DECIDED:
                found.append(candidate)
        return found

    def is_wanted(self, plan: Plan) -> bool:
        """Whether the user would take it as the default artifact."""
        request = self.request
        precisions = request.precisions or (() if request.search else ("fp32",))
        is_there = plan.on_gpu or request.device != "cuda"
        return is_there and self._has_format(plan) and plan.precision in (precisions or (plan.precision,))

    def is_worth_having(self, plan: Plan) -> bool:
        """An exact artifact is kept beside a lossy winner, whatever precision was asked for."""
        return self.is_wanted(plan) or (plan.is_exact and self._has_format(plan))

    def _has_format(self, plan: Plan) -> bool:
        return not plan.is_interim and plan.format in (self.request.formats or (plan.format,))

    def finalists(self) -> list[CandidateState]:
        """The possible winners, best first. An unjudged artifact may win only where the user ruled exact ones out."""
        only_lossy = "fp32" not in (self.request.precisions or ("fp32",))
        passing = ("verified", "unjudged") if only_lossy else ("verified",)
        return self._ranked(lambda each: each.status in passing and self.is_wanted(each.plan))

    def exact_finalists(self) -> list[CandidateState]:
        return self._ranked(
            lambda each: each.status == "verified" and each.plan.is_exact and self._has_format(each.plan)
        )

    def _ranked(self, counts: Callable[[CandidateState], bool]) -> list[CandidateState]:
        measured = [each for each in self.candidates.values() if each.measure and counts(each)]
        return sorted(measured, key=lambda each: each.cost)

    @property
    def leader(self) -> CandidateState | None:
        return next(iter(self.finalists()), None)

    @property
    def exact_leader(self) -> CandidateState | None:
        return next(iter(self.exact_finalists()), None)

    def best_of_kind(self, plan: Plan) -> CandidateState | None:
        return next((each for each in self.finalists() if each.plan.kind == plan.kind), None)

    def to_keep(self) -> list[CandidateState]:
        """The candidates for the bundle. For another machine, the few that could win there are added."""
        kept = self._winner_and_fallback()
        if not kept or not self.request.serves_elsewhere or self.request.objective == "size":
            return kept
        best = [each for each in self.finalists() if each is self.best_of_kind(each.plan)]
        contenders = [each for each in best[:_MOST_CONTENDERS] if each.measure < REACH * kept[0].measure]
        return list(dict.fromkeys([*kept, *contenders]))

    def _winner_and_fallback(self) -> list[CandidateState]:
        if (winner := self.leader) is None:
            return []
        fallback = choose_fallback(winner.name, [each.as_contender() for each in self.exact_finalists()])
        return [winner, self.candidates[fallback]] if fallback else [winner]
