"""Write the chosen artifacts, their golden vectors and the report as a bundle."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from modelport.bundle.manifest import FORMAT_VERSION, ArtifactRecord, EntryRecord, Golden, Manifest, write_manifest
from modelport.bundle.staging import staged_bundle
from modelport.core.report import EntryInfo, Report
from modelport.core.runtime import WITH_METHODS
from modelport.reference.evidence import EntryReference, Reference
from modelport.search import artifact_tasks, source_tasks
from modelport.search.trial import Trial
from modelport.search.workshop import Workshop

Renderer: TypeAlias = Callable[[Report], str]

_EMBEDDED_SAMPLES = 4


def publish(
    workshop: Workshop, study: Reference, kept: Sequence[Trial], report: Report, force: bool, render: Renderer
) -> Report:
    assert report.output is not None
    with staged_bundle(Path(report.output), force) as folder:
        artifacts = tuple(_write_artifact(trial, study, workshop, folder, report) for trial in kept)
        assets = workshop.source.call(source_tasks.save_assets, workshop.folder, folder / "assets")
        (folder / "report.html").write_text(render(report), "utf-8")
        exact = [trial for trial in kept if trial.is_exact and trial.timing]
        exact = [trial for trial in exact if not trial.plan.on_gpu] or exact
        fallback = min(exact, key=lambda trial: trial.timing.latency if trial.timing else 0, default=None)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            source=study.name,
            default=kept[0].plan.name,
            fallback=fallback.plan.name if fallback and fallback is not kept[0] else None,
            entries={
                each.name: _write_entry(each, evidence, folder)
                for each, evidence in zip(report.entries, study.entries, strict=True)
            },
            artifacts=artifacts,
            gate=workshop.request.gate,
            threads=report.threads,
            cpu=report.cpu,
            versions=study.versions,
            constants=study.constants,
            assets=tuple(f"assets/{name}" for name in assets),
        )
        write_manifest(folder, manifest)
    return report


def _write_entry(entry: EntryInfo, evidence: EntryReference, folder: Path) -> EntryRecord:
    if evidence.streams is None:
        return EntryRecord(entry.signature)
    (folder / "state").mkdir(exist_ok=True)
    shutil.copyfile(evidence.streams.initial, folder / "state" / f"{entry.name}.npz")
    return EntryRecord(entry.signature, evidence.streams.pairs, f"state/{entry.name}.npz")


def _write_artifact(trial: Trial, study: Reference, workshop: Workshop, folder: Path, report: Report) -> ArtifactRecord:
    plan, status = trial.plan, trial.ruling.status
    golden = []
    for evidence in study.entries:
        shutil.copytree(trial.products[evidence.name].folder, folder / plan.name, dirs_exist_ok=True)
        real = [check.path for check in evidence.checks if check.kind == "sample" and workshop.request.embed_samples]
        most = {axis: sizes[2] for axis, sizes in trial.profile(evidence.name).items()}
        for number, case in enumerate(() if status == "not-run" else (*evidence.golden, *real[:_EMBEDDED_SAMPLES])):
            golden.append(Golden(evidence.name, f"golden/{plan.name}.{evidence.name}.{number}.npz"))
            (folder / "golden").mkdir(exist_ok=True)
            trial.worker.call(artifact_tasks.write_golden, evidence.name, case, folder / golden[-1].path, most)
    trial.worker.close()
    files = {entry: f"{plan.name}/{product.path.name}" for entry, product in trial.products.items()}
    cpus = () if status == "not-run" else (report.cpu,)
    runtime = trial.runtime + WITH_METHODS * ("methods" in plan.options)
    return ArtifactRecord(
        plan.name, plan.format, plan.precision, runtime, status, files, plan.options, tuple(golden), cpus
    )
