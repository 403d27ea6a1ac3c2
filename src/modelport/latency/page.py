"""Predicted against measured latency, as tables and as a plot."""

import math
from pathlib import Path

from modelport.build.report import wording
from modelport.build.report.html import render_template
from modelport.build.system.staging import check_file_destination
from modelport.latency.evaluate import TOLERANCE, Evaluation
from modelport.runtime.core.errors import InputError

_TITLE = "Predicted against measured latency"
_LEFT, _TOP, _SIDE = 52, 10, 330


def check_output(path: Path, force: bool) -> None:
    check_file_destination(path)
    if path.suffix.lower() not in (".html", ".htm", ".svg"):
        raise InputError(f"The plot is an .html or an .svg file, not {path.name}. For the figures, use --json.")
    if path.exists() and not force and _TITLE.encode() not in path.read_bytes():
        raise InputError(
            f"{path} exists and is not an earlier plot. Use --force to replace it, or name another with -o."
        )


def model_rows(result: Evaluation) -> list[list[str]]:
    rows = [
        [each.name, *map(wording.number, (each.measured_ms, each.predicted_ms)),
         f"{each.predicted_ms / each.measured_ms - 1:+.0%}", ", ".join(each.unknown)]
        for each in result.models
    ]  # fmt: skip
    return [["model", "measured ms", "predicted ms", "error", "unknown" * any(row[-1] for row in rows)], *rows]


def score_rows(result: Evaluation) -> list[list[str]]:
    rows = [
        [each.method, f"{each.within:.0%}", f"{each.median_error:.1%}", f"{each.worst_error:.0%}",
         wording.ABSENT if each.rank_correlation is None else f"{each.rank_correlation:.3f}"]
        for each in result.scores
    ]  # fmt: skip
    return [["", f"within {TOLERANCE:.0%}", "median error", "worst", "rank correlation"], *rows]


def render(result: Evaluation, as_svg: bool) -> str:
    times = [ms for each in result.models for ms in (each.measured_ms, each.predicted_ms, each.neighbours_ms)]
    low, high = math.log10(min(times) / 1.5), math.log10(max(times) * 1.5)

    def along(ms: float) -> float:
        return _SIDE * min(1.0, max(0.0, (math.log10(ms) - low) / (high - low)))

    steps = (1, 2, 5) if high - low < 3 else (1,)
    ticks = [step * 10.0**power for power in range(math.floor(low), math.ceil(high)) for step in steps]
    return render_template(
        "latency.svg.jinja" if as_svg else "latency.html.jinja",
        title=_TITLE,
        result=result,
        tables=(score_rows(result), model_rows(result)),
        x=lambda ms: _LEFT + along(ms),
        y=lambda ms: _TOP + _SIDE - along(ms),
        ticks=[tick for tick in ticks if low < math.log10(tick) < high],
        ends=(10**low, 10**high),
        band=1 + TOLERANCE,
        say=wording,
    )
