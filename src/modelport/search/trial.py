"""One candidate on its way from a plan to a verdict, in a worker of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from modelport.core.errors import InputError, StepError
from modelport.core.job import method_names
from modelport.core.report import Candidate, Status
from modelport.core.request import Artifact
from modelport.core.size_ranges import SizeRanges
from modelport.core.table import Format, Step, records
from modelport.search import artifact_tasks
from modelport.search.judge import Judge, Ruling, judge_chain
from modelport.search.plans import Chain, Plan
from modelport.search.workshop import Product, Workshop
from modelport.system import stopwatch
from modelport.system.timing import Timing
from modelport.system.worker import Worker

_WORST_FIRST: tuple[Status, ...] = ("failed", "rejected", "skipped", "not-run", "unjudged", "verified")
_CHAINED = "(chained)"  # No entry can have this name.
USABLE = ("verified", "unjudged", "not-run")


@dataclass(frozen=True)
class _Rung:
    judge: Judge
    chain: Chain
    product: Product | None
    ruling: Ruling

    @property
    def repair(self) -> str | None:
        repair: str | None = self.chain[0].options.get("repair")
        return repair

    def __str__(self) -> str:
        return " + ".join(
            f"{move.step} ({r})" if (r := move.options.get("repair")) else move.step for move in self.chain
        )


class Trial:
    """`timing` is on the scale of the run's first measurement; the search rescales them all at its end."""

    def __init__(self, plan: Plan, workshop: Workshop, judges: Sequence[Judge]) -> None:
        joint = any(step.joint and step.gives == plan.format for step in records(Step).values())
        self._methods = method_names([judge.evidence.name for judge in judges]) if joint else {}
        self.plan = (
            dataclasses.replace(plan, options=plan.options | {"methods": self._methods}) if self._methods else plan
        )
        self._workshop, self._judges = workshop, judges
        self.runtime = records(Format)[plan.format].runtime
        self.chains: dict[str, Chain] = {}
        self.products: dict[str, Product] = {}
        self.rulings: dict[str, Ruling] = {}
        self.timing: Timing | None = None
        self._opened: dict[str, Product] = {}
        self._timed_pid: int | None = None
        self.worker = workshop.worker(plan.name, self._reopen)

    @property
    def ruling(self) -> Ruling:
        """The worst entry's."""
        entry = min(self.rulings, key=lambda name: _WORST_FIRST.index(self.rulings[name].status))
        ruling = self.rulings[entry]
        named = (len(self._judges) > 1 or entry == _CHAINED) and ruling.reason and entry
        return dataclasses.replace(ruling, reason=f"{entry}: {ruling.reason}") if named else ruling

    @property
    def is_exact(self) -> bool:
        return self.plan.precision == "fp32"

    @property
    def size_bytes(self) -> int:
        return sum(product.size_bytes for product in {each.key: each for each in self.products.values()}.values())

    def profile(self, entry: str) -> SizeRanges:
        """Empty for an artifact that takes all that the signature allows."""
        profile: SizeRanges = self.plan.options.get("profile", {}).get(entry, {})
        return profile

    def settle(self, status: Status, reason: str) -> None:
        """End the trial without a verdict of the gates."""
        self.rulings = {"": Ruling(status, reason)}
        self.worker.close()

    def climb(self, ladders: Mapping[str, Sequence[Chain]], seconds: float, limit: Callable[[], float]) -> None:
        """For each entry, take the first chain whose artifact passes. Entries that share a file climb together."""
        declined: list[_Rung] = []
        for judges in [self._judges] if self._methods else [[judge] for judge in self._judges]:
            rungs: list[_Rung] = []
            for chain in ladders[judges[0].evidence.name]:
                passed = []
                for judge in judges:
                    if (rung := self._try(chain, judge, seconds, limit())).ruling.status not in USABLE:
                        rungs.append(rung)
                        break
                    passed.append(rung)
                else:
                    break
            else:
                if self.is_exact or self._methods or any(rung.ruling.status != "skipped" for rung in rungs):
                    self._keep(self._explain(rungs))
                    self.worker.close()
                    return
                declined.append(self._explain(rungs))
                continue
            for rung in passed:
                self._keep(rung)
        for rung in declined if self.products else ():  # Beside others, an entry with nothing to lower stays as it is.
            name = rung.judge.evidence.name
            self._keep(self._try(rung.chain[:-1], rung.judge, seconds, limit()))
            if self.rulings[name].status not in USABLE:
                self.worker.close()
                return
        if self.products:
            self._judge_chain()
        else:
            self._keep(declined[0])
            self.worker.close()

    def _keep(self, rung: _Rung) -> None:
        name = rung.judge.evidence.name
        self.rulings[name], self.chains[name] = rung.ruling, rung.chain
        if rung.product:
            self.products[name] = rung.product

    def _judge_chain(self) -> None:
        status = self.ruling.status
        if not self._workshop.studied.chain or status == "not-run":
            return
        artifact = Artifact(self.runtime, {name: each.path for name, each in self.products.items()}, self.plan.options)
        try:
            self.rulings[_CHAINED] = judge_chain(self._workshop, artifact, self.is_exact, status)
        except StepError as error:
            self.rulings[_CHAINED] = Ruling("failed", str(error))

    def build(self, chains: Mapping[str, Chain], seconds: float, limit: float) -> bool:
        """Build and open one chain for each entry, leaving the verdict to `judge`. False if that ended the trial."""
        try:
            for judge in self._judges:
                name = judge.evidence.name
                self.chains[name] = chains[name]
                self.products[name] = self._workshop.build(chains[name], judge.evidence, seconds, limit)
            declined = [product.declined for product in self.products.values()]
            if all(declined):
                self.products = {}
                self.settle("skipped", str(declined[0]))
                return False
            for name, product in self.products.items():
                self._open(name, product)
        except StepError as error:
            self.settle("failed", str(error))
            return False
        return True

    def judge(self) -> None:
        for judge in self._judges:
            name = judge.evidence.name
            self.rulings[name] = self._rule(judge, self.products[name])
            if self.rulings[name].status not in USABLE:
                self.worker.close()
                return
        self._judge_chain()

    def _try(self, chain: Chain, judge: Judge, seconds: float, limit: float) -> _Rung:
        product = None
        try:
            self.worker.start()
            product = self._workshop.build(chain, judge.evidence, seconds, limit)
            if product.declined:
                return _Rung(judge, chain, None, Ruling("skipped", product.declined))
            if self.plan.cannot_run:
                return _Rung(judge, chain, product, Ruling("not-run", self.plan.cannot_run))
            if not self._workshop.request.check:
                return _Rung(judge, chain, product, Ruling("not-run", "its checks were switched off"))
            self._open(judge.evidence.name, product)
        except StepError as error:
            return _Rung(judge, chain, None, Ruling("failed", f"it does not load: {error}" if product else str(error)))
        return _Rung(judge, chain, product, self._rule(judge, product))

    def _rule(self, judge: Judge, product: Product) -> Ruling:
        try:
            worker = self.worker.limited(
                60
                + 10 * (len(judge.checks) * judge.evidence.seconds_per_call + judge.evidence.check_seconds)
                + 10 * len(judge.evidence.holdout) * judge.evidence.seconds_per_call
            )
            profile = self.profile(judge.evidence.name)
            ruling = judge.exact(worker, product.export, profile) if self.is_exact else judge.lossy(worker, profile)
            return judge.noting_profile(ruling, self.plan.name, profile)
        except StepError as error:
            return Ruling("failed", str(error))
        finally:
            self.worker.limited(self._workshop.patience)

    def _explain(self, rungs: list[_Rung]) -> _Rung:
        """The rung that says most about why nothing worked, with a line for each of the others."""
        tried = [rung for rung in rungs if rung.ruling.status != "skipped"] or rungs
        best = tried[0]
        if best.ruling.status == "failed":  # What still fails after the repairs is what the user has to change.
            best = next((rung for rung in reversed(tried) if rung.repair == "python"), best)
        ruling, judge = best.ruling, best.judge
        if best.product and self.is_exact and not self.plan.on_gpu:
            artifact = Artifact(self.runtime, {judge.evidence.name: best.product.path})
            ruling = judge.explain(ruling, artifact, self.plan.format)
        others = [
            f"\n  Also tried {rung}: {str(rung.ruling.reason).splitlines()[0][:160]}"
            for rung in tried
            if rung is not best
        ]
        return dataclasses.replace(best, ruling=dataclasses.replace(ruling, reason=f"{ruling.reason}{''.join(others)}"))

    def _open(self, entry: str, product: Product) -> None:
        self._opened.pop(entry, None)
        self._open_in(self.worker, entry, product)
        self._opened[entry] = product

    def _open_in(self, worker: Worker, entry: str, product: Product) -> None:
        signature = next(judge.evidence.signature for judge in self._judges if judge.evidence.name == entry)
        artifact = Artifact(self.runtime, {entry: product.path}, self.plan.options)
        threads = self.plan.options.get("threads", self._workshop.request.threads)
        try:
            worker.call(artifact_tasks.open_entry, artifact, entry, signature, threads)
        except InputError as error:
            if not self.plan.on_gpu:
                raise
            raise StepError(str(error)) from None  # A faulty CUDA set-up costs only its candidates.

    def _reopen(self, worker: Worker) -> None:
        for entry, product in self._opened.items():
            self._open_in(worker, entry, product)

    def run_round(self, seconds: float) -> Timing:
        folder = self._workshop.folder
        if self.worker.pid is None or self.worker.pid != self._timed_pid:
            streams = self.plan.options.get("streams", 1)
            for entry in self._workshop.studied.entries:
                self.worker.call(artifact_tasks.load_for_timing, folder, entry.name, entry.timing, streams, entry.calls)
            self._timed_pid = self.worker.pid
        return self.worker.call(stopwatch.run_round, folder, seconds)

    def as_candidate(self) -> Candidate:
        plan, ruling, several = self.plan, self.ruling, len(self._judges) > 1 or _CHAINED in self.rulings
        fidelity = [
            dataclasses.replace(output, name=f"{entry}: {output.name}") if several else output
            for entry, each in self.rulings.items()
            for output in each.fidelity
        ]
        steps = [f"{e}: {note}" if several else note for e, product in self.products.items() for note in product.notes]
        if self._methods and self.products:
            steps = list(next(iter(self.products.values())).notes)
        return Candidate(
            plan.name,
            plan.format,
            plan.precision,
            ruling.status,
            ruling.reason,
            size_bytes=self.size_bytes if len(self.products) == len(self._judges) else None,
            fidelity=tuple(fidelity),
            metric=next((each.metric for each in self.rulings.values() if each.metric), None),
            steps=tuple(filter(None, steps)),
            options=plan.options,
            streams=tuple(each.stream for each in self.rulings.values() if each.stream),
        )
