"""Load and probe a run's model, and tell which workload it is."""

from modelport.build.sources.live import Live
from modelport.build.workers.run import Run
from modelport.build.workloads import generation_tasks
from modelport.build.workloads.calls import Workload
from modelport.build.workloads.generation import (
    EncoderDecoder,
    LanguageModel,
    VisionLanguageModel,
    source_continuations,
)
from modelport.build.workloads.parts import Parts
from modelport.build.workloads.stream import Stream
from modelport.runtime.generation.rules import GENERATION_CONFIG, RULES


def open_workload(run: Run, objects: Live, lossy: bool) -> Workload:
    """With `lossy`, enough samples are kept for a hold-out."""
    run.load(objects)
    with run.probing():
        run.make_reference(lossy)
        workload = _choose(run)
        run.add_extremes(workload.takes_empty_axes)
    return workload


def _choose(run: Run) -> Workload:
    if run.source.call(generation_tasks.can_generate, run.folder):
        continuations = source_continuations(run, lossy=False)
        if continuations.problem is None and run.reference.takes_images:
            return VisionLanguageModel(run, continuations)
        if continuations.problem is None:
            return (LanguageModel if run.reference.is_language_model else EncoderDecoder)(run, continuations)
        run.source.call(generation_tasks.stop_generating, run.folder)
        run.warnings.append(f"The bundle cannot generate, since {continuations.problem}. It gives the logits only.")
        run.drop_constants(RULES, GENERATION_CONFIG)
    if run.reference.chained or run.reference.runs:
        return Parts(run)
    return Stream(run) if any(entry.streams for entry in run.reference.entries) else Workload(run)
