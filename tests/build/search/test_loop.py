"""The loop's policy, with candidates that only move a fake clock."""

import dataclasses
from dataclasses import dataclass

import pytest

from modelport.build.core.budget import Budget
from modelport.build.core.plan import Plan
from modelport.build.core.request import Request
from modelport.build.search.agenda import Agenda
from modelport.build.search.candidate import CandidateState, Stage
from modelport.build.search.loop import SearchLoop
from modelport.build.verify.verdict import Verdict
from modelport.runtime.core.errors import StepError

SECONDS = {"draft": 2, "build": 20, "verify": 5, "time": 1, "emulate": 5000}


@dataclass
class Truth:
    """What a plan turns out to be. `first_timing` is a reading that other work on the machine has spoilt."""

    plan: Plan
    measure: float
    draft: float = 0.0
    status: str = "verified"
    first_timing: float = 0.0
    crashes: bool = False
    is_wrong_elsewhere: bool = False


class Fake(CandidateState):
    def __init__(self, plan, world):
        super().__init__(plan)
        self.world, self.truth, self.timed, self.is_loaded = world, world.truths[plan.name], 0.0, False
        self.awaits_emulator = world.is_emulated

    def do(self, action):
        self.is_loaded = True
        self.world.most_loaded = max(self.world.most_loaded, sum(c.is_loaded for c in self.world.candidates.values()))
        self.world.now += SECONDS[action]
        self.world.log.append(f"{action} {self.name}")

    def build(self, base, draft):
        self.do("draft" if draft else "build")
        self.timed = 0.0

    def verify(self, base):
        assert base is None or base.status == "verified"
        if self.world.is_emulated and not self.awaits_emulator:
            with self.world.budget.phase("emulating"):
                self.do("emulate")
            self.settle(Verdict("rejected", "it is wrong") if self.truth.is_wrong_elsewhere else Verdict("verified"))
            return
        self.do("verify")
        self.settle(Verdict(self.truth.status, None if self.truth.status == "verified" else "it is wrong"))

    def time(self, rival, rematch=False):
        self.do("time")
        if self.truth.crashes:
            raise StepError("it crashed")
        true = self.truth.draft if self.stage is Stage.DRAFTED else self.truth.measure
        self.timed, self.truth.first_timing = self.truth.first_timing or true, 0.0

    def rest(self):
        self.is_loaded = False

    def seconds_to_finish(self):
        return SECONDS["verify"] + (SECONDS["build"] + SECONDS["time"]) * (self.stage < Stage.BUILT)

    @property
    def measure(self):
        return self.timed


class World:
    def __init__(self, *truths, tuned=(), budget=1000, **request):
        self.truths = {truth.plan.name: truth for truth in (*truths, *tuned)}
        self.plans, self.tuned = [truth.plan for truth in truths], [truth.plan for truth in tuned]
        self.is_emulated = "platform" in request
        self.now, self.log, self.most_loaded = 0.0, [], 0
        self.budget = Budget(budget, lambda: self.now)
        agenda = Agenda(Request(**{"search": True, "threads": 2} | request), lambda plan: Fake(plan, self))
        self.candidates = agenda.candidates
        loop = SearchLoop(agenda, self, self.budget, self.log.append)
        self.kept = [each.name for each in (loop.optimize() if agenda.request.search else loop.export())]

    def search_plans(self):
        return self.plans

    def tunings(self, leader):
        return [plan for plan in self.tuned if plan.bases[0].name == leader.name]

    def export_plan(self, format, precision):
        return next(plan for plan in self.plans if (plan.format, plan.precision) == (format, precision))

    def done_to(self, name):
        return [line.split()[0] for line in self.log if line.split()[1:] == [name]]

    def reason(self, name):
        return self.candidates[name].verdict.reason


PLAIN = Plan("plain", "a")
OTHER = Plan("other", "b")
INT8 = Plan("int8", "a", "int8", (PLAIN,), has_draft=True)
OTHER_INT8 = Plan("other-int8", "b", "int8", (OTHER,), has_draft=True)


def test_an_exact_artifact_comes_first_and_is_announced():
    world = World(Truth(INT8, 4, 4), Truth(PLAIN, 10))
    assert world.log[:3] == ["verify plain", "time plain", "plain is verified. Looking for something better"]
    assert world.kept == ["int8", "plain"]


def test_only_the_fastest_draft_is_refined_and_verified():
    world = World(Truth(PLAIN, 10), Truth(INT8, 6, 6), Truth(OTHER, 11), Truth(OTHER_INT8, 4, 3.9))
    assert world.kept == ["other-int8", "plain"]
    assert world.done_to("int8") == ["draft", "time"]
    assert world.reason("int8") == "dropped before verification: its draft takes 1.50× the time of other-int8"
    assert world.log.index("build other-int8") < world.log.index("verify other") < world.log.index("verify other-int8")


def test_a_base_is_not_verified_for_a_draft_that_loses():
    world = World(Truth(PLAIN, 10), Truth(INT8, 4, 4), Truth(OTHER, 11), Truth(OTHER_INT8, 8, 8))
    assert world.done_to("other") == ["build", "time"]
    assert world.candidates["other"].status == "skipped"


@pytest.mark.parametrize("fate", [{"measure": 9}, {"measure": 3, "status": "rejected"}])
def test_when_the_best_draft_disappoints_the_next_gets_its_turn(fate):
    world = World(Truth(PLAIN, 10), Truth(INT8, draft=3, **fate), Truth(OTHER, 11), Truth(OTHER_INT8, 5, 5))
    assert world.kept == ["other-int8", "plain"]
    assert ("verify" in world.done_to("int8")) == ("status" in fate)


@pytest.mark.parametrize(("measure", "winner"), [(9.6, "plain"), (9.4, "other")])
def test_a_gain_under_5_percent_is_not_verified(measure, winner):
    world = World(Truth(PLAIN, 10), Truth(OTHER, measure))
    assert world.kept == [winner]
    assert ("verify" in world.done_to("other")) == (winner == "other")


def test_what_cannot_win_at_best_is_never_built_and_the_report_says_why():
    world = World(Truth(PLAIN, 10), Truth(dataclasses.replace(OTHER, best_case=8), 8), Truth(INT8, 4, 4))
    assert world.done_to("other") == []
    assert world.reason("other") == "not tried: at best it would take 2.00× the time of int8"


def test_thorough_verifies_everything():
    hopeless = dataclasses.replace(OTHER, best_case=50)
    world = World(Truth(PLAIN, 10), Truth(hopeless, 60), Truth(INT8, 20, 20), thorough=True)
    assert {each.status for each in world.candidates.values()} == {"verified"}
    assert world.kept == ["plain"]


def test_a_faster_exact_artifact_is_verified_as_the_fallback():
    world = World(Truth(PLAIN, 10), Truth(INT8, 4, 4), Truth(OTHER, 7))
    assert world.kept == ["int8", "other"]
    hardly_faster = World(Truth(PLAIN, 10), Truth(INT8, 4, 4), Truth(OTHER, 8.5))
    assert hardly_faster.kept == ["int8", "plain"] and hardly_faster.reason("other").endswith("has to gain 30%")


def test_a_close_loser_is_timed_against_the_new_leader_before_it_is_dropped():
    unlucky = Truth(OTHER_INT8, 3.5, 3.5, first_timing=4.2)
    world = World(Truth(PLAIN, 10), Truth(INT8, 4, 4), Truth(OTHER, 11), unlucky)
    assert world.kept[0] == "other-int8"


def test_a_candidate_whose_base_is_wrong_falls_back_on_the_next_or_is_skipped():
    fused = Plan("fused", "a", bases=(PLAIN,))
    on_either = dataclasses.replace(INT8, bases=(fused, PLAIN))
    truths = Truth(PLAIN, 10), Truth(fused, 10, status="rejected"), Truth(on_either, 5, 5)
    world = World(*truths, Truth(OTHER, 10, status="rejected"), Truth(OTHER_INT8, 1, 1))
    assert world.kept == ["int8", "plain"]
    assert world.reason("other-int8") == "other, which it is built from, is rejected"


def test_only_the_winner_is_tuned():
    tunings = [Plan(f"{base.name}-1t", "a", base.precision, (base,), options={"threads": 1}) for base in (PLAIN, INT8)]
    world = World(Truth(PLAIN, 10), Truth(INT8, 4, 4), tuned=[Truth(tunings[0], 9), Truth(tunings[1], 3)])
    assert world.kept == ["int8-1t", "plain"]
    assert "plain-1t" not in world.candidates


@pytest.mark.parametrize("budget", range(8, 160, 9))
def test_the_budget_is_kept_and_what_it_cut_is_named(budget):
    truths = Truth(PLAIN, 10), Truth(INT8, 6, 3), Truth(OTHER, 9), Truth(OTHER_INT8, 4, 4)
    world = World(*truths, budget=budget)
    assert world.kept and world.now <= 1.25 * budget
    if world.kept[0] != "other-int8":
        assert world.reason("other-int8") == f"the budget of {budget} s ran out"


def test_a_short_budget_finishes_one_candidate_and_does_not_draft_them_all():
    others = [Truth(dataclasses.replace(INT8, name=f"draft-{n}"), 9, 9) for n in range(9)]
    world = World(Truth(PLAIN, 10), Truth(INT8, 4, 4), *others, budget=40)
    assert world.kept[0] == "int8"


def test_a_built_candidate_that_clearly_leads_is_verified_though_the_budget_has_run_out(monkeypatch):
    monkeypatch.setattr(Fake, "seconds_to_finish", lambda self: 1000 if self.stage is Stage.BUILT else 1)
    assert World(Truth(PLAIN, 10), Truth(INT8, 5, 5), budget=100).kept[0] == "int8"
    close = World(Truth(PLAIN, 10), Truth(INT8, 9, 9), budget=100)
    assert (close.kept, close.reason("int8")) == (["plain"], "the budget of 100 s ran out")


def test_a_draft_that_clearly_leads_is_finished_though_the_budget_has_run_out(monkeypatch):
    monkeypatch.setattr(Fake, "seconds_to_finish", lambda self: 1 if self.stage is Stage.PLANNED else 1000)
    assert World(Truth(PLAIN, 10), Truth(INT8, 2, 2), budget=100).kept[0] == "int8"
    assert World(Truth(PLAIN, 10), Truth(INT8, 9, 9), budget=100).kept == ["plain"]


def test_a_draft_is_not_calibrated_once_the_mix_that_it_waits_for_shows_that_it_cannot_win():
    class Informed(World):
        def search_plans(self):
            is_known = "int8" in self.candidates and self.candidates["int8"].stage >= Stage.BUILT
            return [*self.plans[:-1], dataclasses.replace(self.plans[-1], best_case=8 * is_known)]

    waiting = dataclasses.replace(OTHER_INT8, waits_for="int8")
    truths = Truth(PLAIN, 10), Truth(OTHER, 11), Truth(INT8, 6, 4), Truth(waiting, 9, 3)
    assert "build" in World(*truths).done_to("other-int8")
    world = Informed(*truths)
    assert world.kept[0] == "int8" and "build" not in world.done_to("other-int8")


def test_until_something_passes_the_budget_does_not_count():
    world = World(Truth(PLAIN, 10, status="rejected"), Truth(OTHER, 12), budget=1)
    assert world.kept == ["other"]
    assert world.budget.overrun().startswith("The run took 11.0 s of a 1 s budget")


def test_a_crash_while_timing_costs_only_that_candidate():
    world = World(Truth(PLAIN, 10), Truth(OTHER, 1, crashes=True))
    assert world.kept == ["plain"]
    assert (world.candidates["other"].status, world.reason("other")) == (
        "failed",
        "it failed while being timed: it crashed",
    )


def test_memory_does_not_grow_with_the_number_of_candidates():
    world = World(Truth(PLAIN, 10), *(Truth(Plan(f"other-{n}", "b"), 10 - n) for n in range(1, 9)))
    assert world.kept == ["other-8"] and world.most_loaded <= 3


def test_an_unjudged_artifact_wins_only_where_exact_ones_are_ruled_out():
    truths = Truth(PLAIN, 10), Truth(INT8, 4, 4, status="unjudged")
    assert World(*truths).kept == ["plain"]
    assert World(*truths, precisions=("int8",)).kept == ["int8", "plain"]


def test_export_makes_no_draft_and_keeps_all_or_nothing():
    asked = {"search": False, "formats": ("a", "b"), "precisions": ("int8",)}
    truths = [Truth(PLAIN, 10), Truth(INT8, 20), Truth(OTHER, 10)]
    world = World(*truths, Truth(OTHER_INT8, 30), **asked)
    assert world.kept == ["int8", "other-int8"]
    assert not any(line.startswith("draft") for line in world.log)
    assert World(*truths, Truth(OTHER_INT8, 30, status="rejected"), **asked).kept == []


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_a_second_counts_towards_the_innermost_phase():
    clock = Clock()
    budget = Budget(100, clock)
    with budget.phase("verifying"):
        clock.now += 2
        with budget.phase("building"):
            clock.now += 5
        clock.now += 1
    assert list(budget.phases.items()) == [("building", 5), ("verifying", 3)]
    assert budget.overrun() is None


def test_a_download_is_not_taken_from_the_search_but_is_owned_up_to():
    clock = Clock()
    budget = Budget(100, clock)
    with budget.phase("loading"):
        clock.now += 400
    assert budget.spare == 75
    assert "could not do without loading (400.0 s)" in budget.overrun()


def test_once_something_has_passed_no_step_can_run_far_past_the_budget():
    clock = Clock()
    budget = Budget(100, clock)
    assert budget.step_limit() == 600
    budget.mark_met()
    clock.now = 80
    assert clock.now + budget.step_limit() <= 125
    with budget.waived():
        assert budget.step_limit() == 600


def test_a_quantizers_quota_is_the_same_however_late_it_starts():
    clock = Clock()
    budget = Budget(100, clock)
    early = budget.step_work
    budget.mark_met()
    clock.now = 99
    assert budget.step_work == early < budget.step_limit(has_quota=True)


def test_for_a_target_the_best_of_each_kind_within_reach_is_kept_and_only_those_are_emulated():
    fused = Plan("fused", "a", bases=(PLAIN,))
    truths = Truth(PLAIN, 10), Truth(fused, 9), Truth(INT8, 4, 4), Truth(OTHER, 11), Truth(OTHER_INT8, 7, 7)
    world = World(*truths, platform="arm64")
    assert world.kept == ["int8", "plain", "other-int8"]
    assert [line.split()[1] for line in world.log if line.startswith("emulate")] == world.kept
    assert world.budget.overrun() is None


def test_when_the_target_rejects_the_winner_one_that_was_passed_over_gets_its_turn():
    truths = Truth(PLAIN, 10), Truth(INT8, 2, 2, is_wrong_elsewhere=True), Truth(OTHER, 30), Truth(OTHER_INT8, 6, 6)
    world = World(*truths, platform="arm64")
    assert world.kept == ["other-int8", "plain"]
    assert world.log.index("emulate int8") < world.log.index("build other-int8")


@pytest.mark.parametrize("asked", [{}, {"search": False, "formats": ("a",)}])
def test_nothing_is_kept_if_the_target_rejects_everything(asked):
    assert World(Truth(PLAIN, 10, is_wrong_elsewhere=True), platform="arm64", **asked).kept == []


def test_what_is_built_from_a_base_that_the_target_rejects_is_not_built_from_nothing():
    truths = Truth(PLAIN, 10), Truth(INT8, 6, 6), Truth(OTHER, 4, is_wrong_elsewhere=True), Truth(OTHER_INT8, 5, 5)
    world = World(*truths, platform="arm64")
    assert world.kept == ["int8", "plain"]
    assert world.reason("other-int8") == "other, which it is built from, is rejected"
