"""Any source as an ONNX file, unverified: enough to count its kernels."""

import contextlib
import dataclasses
import shutil
from pathlib import Path

from modelport.build.candidates.steps import Steps
from modelport.build.core.job import Job
from modelport.build.core.request import Request, SourceRef
from modelport.build.reference.axes import Shapes
from modelport.build.search.routes import find_routes
from modelport.build.sources import live
from modelport.build.sources.frameworks import framework_of
from modelport.build.sources.live import Live
from modelport.build.workers import source_tasks
from modelport.build.workers.run import open_run
from modelport.build.workloads.choose import open_workload
from modelport.runtime.core.errors import InputError, StepError
from modelport.runtime.core.progress import Progress
from modelport.runtime.core.signature import Signature, TensorSpec
from modelport.runtime.core.tensors import Case, Tensors, read_case, write_case
from modelport.runtime.rpc.worker import InProcess


def as_onnx(ref: SourceRef, objects: Live, request: Request, folder: Path, progress: Progress) -> tuple[Path, Shapes]:
    """The file, in `folder`, and the shapes of a sample of middling size."""
    framework = framework_of(objects.model)
    if framework and framework.name == "torch":
        with contextlib.suppress(StepError):
            return _trace_here(ref, objects, request, folder)
    with open_run(ref, request, progress) as run:
        workload, reference = open_workload(run, objects, lossy=False), run.reference
        if len(reference.entries) > 1:
            names = ", ".join(each.name for each in reference.entries)
            raise InputError(f"{reference.name} has several entries. Pick one with --entry: {names}.")
        entry, problems = reference.entries[0], []
        progress("Exporting the graph")
        for route in find_routes(entry.framework, "onnx", entry.code, request):
            try:
                stored = Steps(workload).follow(route, None, entry.name)
            except StepError as error:
                problems.append(str(error))
                continue
            if stored.built.declined:
                continue
            shutil.copytree(stored.path.parent, folder, dirs_exist_ok=True)
            inputs = read_case(entry.timing[len(entry.timing) // 2]).inputs
            return folder / stored.path.name, {name: array.shape for name, array in inputs.items()}
    raise InputError(f"{reference.name} cannot be written as ONNX, which prediction needs: {''.join(problems[:1])}")


def _trace_here(ref: SourceRef, objects: Live, request: Request, folder: Path) -> tuple[Path, Shapes]:
    """An architecture search asks about thousands of modules, and cannot wait for a worker and probes each time."""
    live.hold(objects, folder)
    try:
        InProcess().call(source_tasks.open_session, folder, ref, request.threads)
        cases = InProcess().call(source_tasks.answer_first_samples, folder, "sample")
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
