"""Write the chosen artifacts, their golden vectors and the report as a bundle."""

import dataclasses
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias

from modelport.build.candidates.compiled_gain import gain_option
from modelport.build.candidates.in_worker import WorkerCandidate
from modelport.build.core.report import EntryInfo, Report
from modelport.build.publish.anonymous import sample_names, sample_texts, without_samples
from modelport.build.publish.embed import embed_holdout
from modelport.build.publish.summary import with_time_taken
from modelport.build.publish.written import check_written
from modelport.build.reference.reference import EntryReference
from modelport.build.search.fallback import choose_fallback
from modelport.build.system.bundles import staged_bundle
from modelport.build.verify import on_source
from modelport.build.verify.verdict import PASSED
from modelport.build.workers import artifact_tasks, source_tasks
from modelport.build.workers.run import Run
from modelport.build.workloads.calls import Workload
from modelport.runtime.bundle.build_record import BuildRecord
from modelport.runtime.bundle.manifest import (
    ArtifactRecord,
    EntryRecord,
    Golden,
    Manifest,
    least_version,
    write_manifest,
)
from modelport.runtime.engines.table import WITH_METHODS

Renderer: TypeAlias = Callable[[Report], str]

_EMBEDDED_SAMPLES = 4
_STORED_GATE_VERSION = 5  # An older `tune` would not find the source's noise, and would reject right artifacts.


def publish(
    workload: Workload, kept: Mapping[WorkerCandidate, BuildRecord], report: Report, force: bool, render: Renderer
) -> Report:
    """The first of `kept` is the default artifact."""
    assert report.output is not None and report.chosen is not None
    run, reference = workload.run, workload.run.reference
    with staged_bundle(Path(report.output), force) as folder:
        artifacts = tuple(
            dataclasses.replace(_write_artifact(candidate, workload, folder, report), build=build)
            for candidate, build in kept.items()
        )
        assets = run.source.call(source_tasks.save_assets, run.folder, folder / "assets", run.task.record)
        (folder / "report.html").write_text(render(_for_the_page(report, run)), "utf-8")
        entries = {
            each.name: _write_entry(each, reference.entry(each.name), folder, run.request.embed_samples)
            for each in report.entries
        }
        version = least_version(artifacts, entries, reference.constants, run.task.record)
        manifest = Manifest(
            format_version=max(version, _STORED_GATE_VERSION * run.request.embed_holdout),
            source=reference.name,
            default=report.chosen,
            fallback=choose_fallback(report.chosen, [each.as_contender() for each in kept if each.timing]),
            entries=entries,
            artifacts=artifacts,
            gate=run.request.gate,
            threads=report.threads,
            cpu=report.cpu,
            versions=reference.versions,
            constants=reference.constants,
            assets=tuple(f"assets/{name}" for name in assets),
            task=run.task.record,
            ignored_inputs=run.task.ignored,
            objective=run.request.objective,
            holdout=embed_holdout(workload, list(kept), folder) if run.request.embed_holdout else None,
            settings=run.request.settings,
        )
        write_manifest(folder, manifest)
        for candidate in (each for each in kept if each.status in PASSED):
            check_written(workload, candidate, folder)
    return with_time_taken(report, run.budget)


def _for_the_page(report: Report, run: Run) -> Report:
    """The page travels with the bundle, so it names samples only if the bundle was asked to hold them."""
    report = with_time_taken(report, run.budget)
    if run.request.embed_samples or run.request.embed_holdout:
        return report
    names = sample_names(run.reference, run.ref.samples.path if run.ref.samples else None)
    return without_samples(report, names, sample_texts(run.reference))


def _write_entry(info: EntryInfo, entry: EntryReference, folder: Path, embeds_samples: bool) -> EntryRecord:
    if entry.streams is None:
        return EntryRecord(info.signature, form=entry.form, ids=entry.ids)
    (folder / "state").mkdir(exist_ok=True)
    initial = entry.streams.initial if embeds_samples else entry.streams.shipped or entry.streams.initial
    shutil.copyfile(initial, folder / "state" / f"{entry.name}.npz")
    return EntryRecord(info.signature, entry.streams.pairs, f"state/{entry.name}.npz", entry.form)


def _write_artifact(candidate: WorkerCandidate, workload: Workload, folder: Path, report: Report) -> ArtifactRecord:
    run, plan, status = workload.run, candidate.plan, candidate.status
    assert status is not None
    golden: list[Golden] = []
    for entry in run.reference.entries:
        shutil.copytree(candidate.stored[entry.name].path.parent, folder / plan.name, dirs_exist_ok=True)
        if status != "not-run":
            golden += _write_golden(candidate, entry, workload, folder)
    files = {entry: f"{plan.name}/{stored.path.name}" for entry, stored in candidate.stored.items()}
    cpus = () if status == "not-run" else (report.cpu, *filter(None, [run.emulated_cpu]))
    runtime = candidate.format.runtime + WITH_METHODS * bool(candidate.methods)
    options = candidate.options | gain_option(candidate, workload)
    return ArtifactRecord(plan.name, plan.format, plan.precision, runtime, status, files, options, tuple(golden), cpus)


def _write_golden(candidate: WorkerCandidate, entry: EntryReference, workload: Workload, folder: Path) -> list[Golden]:
    run = workload.run
    samples = [check.path for check in entry.checks if check.kind == "sample" and run.request.embed_samples]
    most = {axis: sizes[2] for axis, sizes in candidate.plan.sizes(entry.name).items()}
    golden, is_exact = [], candidate.plan.is_exact
    made_up, is_thinned = workload.golden_inputs(entry)
    for number, case in enumerate((*made_up, *samples[:_EMBEDDED_SAMPLES])):
        path = f"golden/{candidate.name}.{entry.name}.{number}.npz"
        (folder / "golden").mkdir(exist_ok=True)
        worker = candidate.opened.worker(candidate.stored)
        worker.call(artifact_tasks.write_golden, entry.name, case, folder / path, most, is_thinned)
        noise = run.source.call(
            on_source.golden_tolerance, run.folder, entry.name, folder / path, entry.scales, is_exact
        )
        if not is_exact:  # On one input with few outputs, the error can be small by luck.
            usual = {each.name: each.rms_error or 0.0 for each in candidate.verdicts[entry.name].fidelity}
            noise = {name: max(error, usual.get(name, 0.0)) for name, error in noise.items()}
        golden.append(Golden(entry.name, path, noise))
    return golden
