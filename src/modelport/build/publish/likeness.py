"""Compare a new bundle with the one that it was built like."""

from modelport.build.candidates.in_worker import WorkerCandidate
from modelport.build.core.like import Like
from modelport.build.core.report import Figures, Likeness
from modelport.build.quantize.earlier import REPAIR
from modelport.build.workers.run import Run
from modelport.runtime.bundle.build_record import BuildRecord, count_precisions


def compare(like: Like, chosen: WorkerCandidate, build: BuildRecord, why_searched: str | None) -> Likeness:
    old = like.artifacts[0]
    before, after = _figures(old.name, old.build), _figures(chosen.name, build)
    if why_searched or old.build is None:
        return Likeness(like.name, "searched", before, after, None, why_searched, like.taken)
    changed = None
    if len(old.build.layers) == len(build.layers):
        changed = sum(
            one.precision != other.precision for one, other in zip(old.build.layers, build.layers, strict=True)
        )
    is_repaired = any(REPAIR in step.move.options for stored in chosen.stored.values() for step in stored.lineage)
    return Likeness(like.name, "repaired" if is_repaired else "repeated", before, after, changed, None, like.taken)


def what_is_lost(like: Like, run: Run) -> list[str]:
    """Warnings about what the old bundle had, and what only a flag that is not taken over gives."""
    lost = []
    if like.manifest.task and not run.task.record:
        lost.append(f"{like.name} has the task {like.manifest.task.name}, and this bundle has none. Add --tokenizer.")
    if like.manifest.holdout and not run.request.embed_holdout:
        lost.append(f"{like.name} holds its samples for tune, and this bundle does not. Add --embed-holdout for that.")
    return lost


def _figures(name: str, build: BuildRecord | None) -> Figures:
    if build is None:
        return Figures(name)
    return Figures(
        name, build.latency_ms, build.speedup, build.size_bytes, build.snr_db, count_precisions(build.layers)
    )
