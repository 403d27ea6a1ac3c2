"""Compare a new bundle with the one that it was built like."""

from modelport.build.candidates.in_worker import WorkerCandidate
from modelport.build.core.like import Like
from modelport.build.core.report import Figures, Likeness
from modelport.build.quantize.earlier import REPAIR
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


def _figures(name: str, build: BuildRecord | None) -> Figures:
    if build is None:
        return Figures(name)
    return Figures(
        name, build.latency_ms, build.speedup, build.size_bytes, build.snr_db, count_precisions(build.layers)
    )
