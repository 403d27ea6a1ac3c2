"""Any source as an ONNX file, unverified: enough to count its kernels."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from pathlib import Path
from typing import TypeAlias

from modelport.core.errors import InputError, StepError
from modelport.core.job import Job
from modelport.core.progress import Progress
from modelport.core.request import Request, SourceRef
from modelport.core.signature import Signature, TensorSpec
from modelport.core.tensors import Case, Tensors, read_case, write_case
from modelport.search import plans, source_tasks
from modelport.search.workshop import open_workshop
from modelport.sources import live
from modelport.sources.frameworks import framework_of
from modelport.sources.live import Live
from modelport.system.worker import InProcess

Shapes: TypeAlias = dict[str, tuple[int, ...]]


def as_onnx(ref: SourceRef, objects: Live, request: Request, folder: Path, progress: Progress) -> tuple[Path, Shapes]:
    """The file, in `folder`, and the shapes of a sample of middling size."""
    if ref.location is None and framework_of(objects.model) == "torch":
        with contextlib.suppress(StepError):
            return _trace_here(ref, objects, request, folder)
    with open_workshop(ref, request, progress) as workshop:
        study = workshop.study(objects, lossy=False)
        if len(study.entries) > 1:
            names = ", ".join(each.name for each in study.entries)
            raise InputError(f"{study.name} has several entries. Pick one with --entry: {names}.")
        evidence, problems = study.entries[0], []
        progress("Exporting the graph")
        for chain in plans.ladder("onnx", evidence, request.opset):
            try:
                product = workshop.build(chain, evidence, 1, workshop.patience)
            except StepError as error:
                problems.append(str(error))
                continue
            shutil.copytree(product.folder, folder, dirs_exist_ok=True)
            inputs = read_case(evidence.timing[len(evidence.timing) // 2]).inputs
            return folder / product.path.name, {name: array.shape for name, array in inputs.items()}
    raise InputError(f"{study.name} cannot be written as ONNX, which prediction needs: {''.join(problems[:1])}")


def _trace_here(ref: SourceRef, objects: Live, request: Request, folder: Path) -> tuple[Path, Shapes]:
    """An architecture search asks about thousands of modules, and cannot wait for a worker and probes each time."""
    live.hold(objects, folder)
    try:
        InProcess().call(source_tasks.open_session, folder, ref, request.threads)
        cases = InProcess().call(source_tasks.answer_first_samples, folder, request.gate, "sample")
        (entry, *others), case = source_tasks.source_of(folder).entries, read_case(cases[0])
        if others:
            raise StepError("it has several entries")
        write_case(cases[0], Case(case.inputs))
        signature = Signature(_specs(case.inputs), _specs(case.outputs))
        job = Job(entry, signature, folder / "model.onnx", examples=(cases[0],))
        job = dataclasses.replace(job, options={"repair": None, "opset": request.opset})
        InProcess().call(source_tasks.build, folder, "onnx-legacy", (job,))
    finally:
        source_tasks.close_session(folder)
        live.release(folder)
    return job.target, {name: array.shape for name, array in case.inputs.items()}


def _specs(tensors: Tensors) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, array.dtype.name, array.shape) for name, array in tensors.items())
