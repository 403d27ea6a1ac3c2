"""Check and time a bundle's artifacts on the machine that will serve it, and choose its default again."""

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from modelport.build.candidates.proposals import fewer_threads
from modelport.build.core.request import SampleFiles
from modelport.build.search.fallback import Contender, choose_fallback
from modelport.build.search.loop import LEAST_GAIN
from modelport.build.system import stopwatch
from modelport.build.system.bundles import check_rewritable, replace_manifest
from modelport.build.system.timing import Timing, interleave, typical
from modelport.build.tune import tasks
from modelport.build.tune.inputs import choose_inputs
from modelport.build.tune.tasks import TimedInputs
from modelport.build.verify.stored import read_stored_gate
from modelport.build.verify.verdict import PASSED
from modelport.runtime.bundle.manifest import ArtifactRecord, Manifest, check_files
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.domain import narrowness
from modelport.runtime.core.errors import InputError, StepError, VerificationError
from modelport.runtime.core.progress import Progress, listening
from modelport.runtime.core.status import Objective, Status
from modelport.runtime.engines.runner import COMPILED, KERNELS, lacks_kernels
from modelport.runtime.rpc.worker import Worker
from modelport.runtime.system.cpu import Cpu, this_cpu

_TELLING_SECONDS = 4.0
_CLEARLY_SLOWER = 1.5  # It is judged by one short round.


@dataclass(frozen=True)
class Standing:
    """An artifact on this machine. The figures are for its best count of `threads`, and `throughput` is a second's."""

    name: str
    status: Status
    reason: str | None = None
    threads: int | None = None
    latency_ms: float | None = None
    throughput: float | None = None


@dataclass(frozen=True)
class Tuning:
    """`chosen` is None if nothing passed. The bundle is then left as it was."""

    chosen: str | None
    previous: str
    cpu: Cpu
    objective: Objective
    whole_gate: bool
    timed_on: str
    artifacts: tuple[Standing, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class _Trial:
    """An artifact that is open in its worker, with one choice of threads. `clock` names it to the stopwatch."""

    record: ArtifactRecord
    clock: Path
    worker: Worker

    def run_round(self, seconds: float) -> Timing:
        return self.worker.call(stopwatch.run_round, self.clock, seconds)


def tune(bundle: Bundle, threads: int, seconds: float, samples: SampleFiles | None, progress: Progress) -> Tuning:
    manifest = bundle.manifest
    check_rewritable(bundle)
    check_files(bundle.folder, manifest)
    stored, objective = read_stored_gate(bundle), _objective(bundle)
    standings: dict[str, Standing] = {}
    trials: list[_Trial] = []
    notes: list[str] = []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        timed, timed_on = choose_inputs(bundle, stored, samples, folder)
        for record in manifest.artifacts:
            worker = stack.enter_context(Worker(record.name))
            if record.options.get(COMPILED):
                progress(f"Compiling {record.name}")
                notes += _compile(bundle, record, threads, worker)
            progress(title := f"Checking {record.name}")
            with listening(functools.partial(_tell, progress, title), _TELLING_SECONDS):
                standings[record.name], more = _examine(bundle, record, threads, worker)
            notes += more
            if standings[record.name].status in PASSED:
                trials += _open_trials(bundle, record, threads, timed, worker)
            else:
                worker.close()
        progress("Timing")
        rounds = interleave([trial.run_round for trial in trials], seconds) if trials else []
    best = _best_of_each(trials, list(map(typical, rounds)), objective)
    for name, (trial, timing) in best.items():
        figures = trial.record.options["threads"], 1000 * timing.latency, 1 / timing.interval
        standings[name] = Standing(name, trial.record.status, None, *figures)
    measures = {name: timing.measure(objective) for name, (_, timing) in best.items()}
    if chosen := _choose(bundle, measures, objective):
        records = tuple(
            _noting(best[each.name][0].record if each.name in best else each, standings[each.name])
            for each in manifest.artifacts
        )
        tuned = dataclasses.replace(manifest, default=chosen, artifacts=records, tuned_on=this_cpu())
        replace_manifest(bundle, dataclasses.replace(tuned, fallback=_fallback(tuned, measures)))
    warnings = tuple(dict.fromkeys(notes))
    return Tuning(
        chosen, manifest.default, this_cpu(), objective, bool(stored), timed_on, tuple(standings.values()), warnings
    )


def _tell(progress: Progress, title: str, detail: str) -> None:
    progress(f"{title}: {detail}")


def _objective(bundle: Bundle) -> Objective:
    return bundle.manifest.objective or ("throughput" if "streams" in bundle.artifact().options else "latency")


def _compile(bundle: Bundle, record: ArtifactRecord, threads: int, worker: Worker) -> list[str]:
    """A warning, if it cannot be done. The program is then checked and timed as it is, as `load` will run it."""
    try:
        worker.call(tasks.compile_artifact, bundle.folder, record, threads)
    except InputError:  # Its runtime or its GPU is missing, which checking it will say.
        return []
    except StepError as error:
        return [f"{record.name} runs uncompiled here: {str(error).rstrip('.')}."]
    return []


def _examine(bundle: Bundle, record: ArtifactRecord, threads: int, worker: Worker) -> tuple[Standing, Sequence[str]]:
    if not record.golden:
        return Standing(record.name, "not-run", "it has no golden vectors"), ()
    if record.options.get(KERNELS) and (lacking := lacks_kernels(record.runtime)):
        return Standing(record.name, "not-run", lacking), ()
    try:
        found = worker.call(tasks.examine, bundle.folder, record, threads)
    except InputError as error:  # Its runtime is not installed.
        return Standing(record.name, "not-run", str(error)), ()
    except (StepError, VerificationError) as error:
        return Standing(record.name, "failed", str(error)), ()
    return Standing(record.name, "rejected" if found.problem else record.status, found.problem), found.notes


def _open_trials(
    bundle: Bundle, record: ArtifactRecord, threads: int, timed: tuple[TimedInputs, ...], worker: Worker
) -> list[_Trial]:
    """Down a ladder of thread counts, until one is clearly slower. For throughput, it is the streams that are fewer."""

    def opened(count: int) -> _Trial:
        options = {"threads": threads, "streams": count} if "streams" in record.options else {"threads": count}
        trial = _Trial(dataclasses.replace(record, options=record.options | options), Path(str(count)), worker)
        worker.call(tasks.load_for_timing, trial.clock, bundle.folder, trial.record, options["threads"], timed)
        return trial

    def roughly(trial: _Trial) -> float:
        return trial.run_round(0).measure(_objective(bundle) if "streams" in record.options else "latency")

    trials = [opened(threads)]
    best = roughly(trials[0])
    for count in () if record.options.get("device") == "cuda" else fewer_threads(threads):
        if (measure := roughly(trial := opened(count))) > _CLEARLY_SLOWER * best:
            worker.call(stopwatch.unload, trial.clock)
            break
        trials.append(trial)
        best = min(best, measure)
    return trials


def _best_of_each(
    trials: Sequence[_Trial], timings: Sequence[Timing], objective: Objective
) -> dict[str, tuple[_Trial, Timing]]:
    best: dict[str, tuple[_Trial, Timing]] = {}
    for trial, timing in zip(trials, timings, strict=True):
        known = best.get(trial.record.name)
        if known is None or timing.measure(objective) * LEAST_GAIN <= known[1].measure(objective):
            best[trial.record.name] = trial, timing
    return best


def _choose(bundle: Bundle, measures: dict[str, float], objective: Objective) -> str | None:
    """The default stays unless it fails here, or a verified artifact clearly beats it, on the device asked for."""
    default = bundle.manifest.default
    if objective == "size" and default in measures:
        return default
    costs = {name: measure for name, measure in measures.items() if bundle.artifact(name).status == "verified"}
    if default in measures:
        costs[default] = measures[default] / LEAST_GAIN
    if bundle.manifest.settings.get("device") == "cuda":
        costs = {name: costs[name] for name in costs if bundle.artifact(name).options.get("device") == "cuda"} or costs
    return min(costs, key=costs.__getitem__, default=None)


def _noting(record: ArtifactRecord, standing: Standing) -> ArtifactRecord:
    if standing.status == "not-run":
        return record
    here = this_cpu()
    verified, rejected = ([cpu for cpu in cpus if cpu != here] for cpus in (record.verified_on, record.rejected_on))
    if standing.status in PASSED:
        verified.append(here)
    elif standing.status == "rejected":
        rejected.append(here)
    return dataclasses.replace(record, verified_on=tuple(verified), rejected_on=tuple(rejected))


def _fallback(manifest: Manifest, measures: dict[str, float]) -> str | None:
    contenders = [
        Contender(each.name, each.precision, each.options, narrowness(each.options), measures.get(each.name, math.inf))
        for each in manifest.artifacts
        if each.status == "verified"
    ]
    return choose_fallback(manifest.default, contenders)
