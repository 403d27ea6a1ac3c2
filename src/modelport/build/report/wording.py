"""How a report's numbers and advice are put into words, alike in the terminal and on the page."""

import itertools
import json
import keyword
import math
import shlex
from collections.abc import Mapping

from modelport.build.core.report import Candidate, EntryInfo, Figures, Report, SourceInfo, StreamInfo, TaskMetric
from modelport.runtime.bundle.build_record import BuildRecord, count_precisions
from modelport.runtime.core.draws import SEED
from modelport.runtime.core.forms import CallForm
from modelport.runtime.core.tolerance import MAX_SNR_DB

ABSENT = "-"
_LISTED_OPERATORS = 10


def number(value: float) -> str:
    """Three significant digits, or the whole number."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def speed_heading(report: Report) -> str:
    return "throughput" if report.objective == "throughput" else "latency"


def speed(report: Report, measured: Candidate | SourceInfo) -> str:
    if report.objective == "throughput":
        return ABSENT if measured.throughput is None else f"{number(measured.throughput)}/s"
    return ABSENT if measured.latency_ms is None else f"{number(measured.latency_ms)} ms"


def speedup(factor: float | None) -> str:
    return ABSENT if factor is None else f"{factor:.2f}x"


def size(count: int | None) -> str:
    if count is None:
        return ABSENT
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * scale:
            return f"{number(count / scale)} {unit}"
    return f"{count} B"


def decibels(snr: float | None) -> str:
    return ABSENT if snr is None else "equal" if snr >= MAX_SNR_DB else f"{snr:.1f} dB"


def percent(share: float | None) -> str:
    # A single disagreement must not round up to none.
    return ABSENT if share is None else "100%" if share == 1 else f"{min(share, 0.999):.1%}"


def agreement(candidate: Candidate) -> str:
    return percent(min((o.agreement for o in candidate.fidelity if o.agreement is not None), default=None))


def neighbours(candidate: Candidate) -> list[str]:
    outputs = [
        output for output in candidate.fidelity if output.neighbours is not None and candidate.precision != "fp32"
    ]
    return [f'"{output.name}" keeps {percent(output.neighbours)} of the nearest neighbours' for output in outputs]


def worst_samples(candidate: Candidate) -> list[str]:
    """A line for each output of a lossy artifact, from the one with the worst sample."""
    outputs = [output for output in candidate.fidelity if output.worst and candidate.precision != "fp32"]
    lines = []
    for output in sorted(outputs, key=lambda output: output.worst[0].snr_db):
        samples = "; ".join(f"{each.name}, {decibels(each.snr_db)}" for each in output.worst)
        lines.append(f'Worst samples for "{output.name}": {samples}')
    return lines


def metric(task: TaskMetric) -> str:
    return (
        f"{task.name} {task.value:.3f} (95%: {task.low:.3f} to {task.high:.3f}), "
        f"source {task.source:.3f}, on {task.samples} samples"
    )


def stream(info: StreamInfo) -> str:
    factor = "" if info.real_time_factor is None else f", real-time factor {number(info.real_time_factor)}"
    return (
        f"{info.entry} streamed: p50 {number(info.p50_ms)} ms, p99 {number(info.p99_ms)} ms a chunk{factor}; "
        f"drift from {decibels(info.start_snr_db)} to {decibels(info.end_snr_db)} over {info.longest} chunks"
    )


def generation(measured: Candidate | SourceInfo) -> list[str]:
    lines = []
    if (first := measured.first_token_ms) and (rate := measured.tokens_per_second):
        lines.append(f"first token after {number(first)} ms, then {number(rate)} tokens a second")
    if isinstance(measured, Candidate) and (found := measured.generation):
        clear = "" if found.clear_choices is None else f", and {percent(found.clear_choices)} of its clear choices"
        lines.append(
            f"KL divergence {found.kl:.2g} (limit {found.max_kl:g}); "
            f"the source's top token at {percent(found.top_tokens)} of {found.positions:,} positions{clear}; "
            f"left to itself, typically the first {found.same_tokens} of its {found.free_tokens} tokens"
        )
        if found.long_form is not None:
            lines.append(f"on a long recording, {percent(found.long_form)} of its text is the source's")
    return lines


def operator_shares(times: dict[str, float]) -> list[tuple[str, float, float]]:
    """The name, milliseconds and share of the slowest operators, and then of all others together."""
    rows = sorted(times.items(), key=lambda row: -row[1])
    if len(rest := rows[_LISTED_OPERATORS:]) > 1:
        rows = [*rows[:_LISTED_OPERATORS], (f"{len(rest)} others", sum(time for _, time in rest))]
    total = sum(times.values())
    return [(name, time, time / total) for name, time in rows] if total > 0 else []


def runs(sizes: tuple[int, ...]) -> str:
    """Three or more sizes in a row are given as a range."""
    groups = [[size for _, size in run] for _, run in itertools.groupby(enumerate(sizes), lambda n: n[1] - n[0])]
    return ", ".join(f"{g[0]}–{g[-1]}" if g[2:] else ", ".join(map(str, g)) for g in groups) or ABSENT


def first_reason(candidate: Candidate) -> str:
    return (candidate.reason or "").strip().partition("\n")[0]


def ranked(report: Report) -> list[Candidate]:
    """The winner, then what else is in the bundle, then the losers; each group by speed, with the untimed last."""

    def place(candidate: Candidate) -> tuple[bool, bool, float]:
        if report.objective == "throughput":
            slowness = -candidate.throughput if candidate.throughput else math.inf
        else:
            slowness = candidate.latency_ms or math.inf
        return candidate.name != report.chosen, candidate.path is None, slowness

    return sorted(report.candidates, key=place)


def took(report: Report) -> str:
    """Empty if the run was not timed."""
    if not report.seconds and not report.phases:
        return ""
    total = f"Took {_seconds(report.seconds)} s"
    phases = ", ".join(f"{name} {_seconds(seconds)}" for name, seconds in report.phases.items())
    return f"{total}: {phases}." if phases else f"{total}."


def warnings(report: Report) -> tuple[str, ...]:
    return (*report.warnings, report.over_budget) if report.over_budget else report.warnings


def conditions(report: Report) -> str:
    cpu = f"{report.cpu.name}, {report.threads} thread{'s' * (report.threads != 1)}"
    where = "CPU" if report.source.device == "cpu" else "GPU"
    return f"{report.gpu} and {cpu}, with the source on the {where}" if report.gpu else cpu


def target(report: Report) -> str:
    """Empty without one."""
    if report.target is None or report.chosen is None:
        return ""
    where = report.stand_in.name if report.stand_in else "this machine, which is of that kind"
    return f"For {report.target}, the bundle's artifacts were held to the gate on {where}."


def usage(report: Report, path: str | None) -> list[str]:
    """The lines of Python that call the bundle at `path`."""
    streaming = [each for each in report.entries if each.state and not report.generates]
    entry = next(iter((*streaming, *report.entries)), None)
    names = _arguments(entry) if entry else []
    if all(name.isascii() and name.isidentifier() and not keyword.iskeyword(name) for name in names):
        arguments = ", ".join(f"{name}=..." for name in names)
    else:
        arguments = "**{" + ", ".join(f"{_literal(name)}: ..." for name in names) + "}"
    lines = ["import modelport", f"model = modelport.load({path or 'bundle'!r})"]
    if report.task:
        examples = {"text": '"a sentence"', "image": '"image.jpg"', "audio": '"clip.wav"'}
        example = examples.get(str(report.takes), '"image.jpg", text="What is this?"')
        pairs = {"rerank": '("a query", "a passage")', "answer": '("A question?", "Its context.")'}
        return [*lines, f"answer = model.predict({pairs.get(report.task, example)})"]
    if report.generates:
        return [*lines, f"tokens = model.generate({arguments})"]
    if entry and entry.state:
        return [*lines, f"stream = model.stream({_literal(entry.name)})", f"outputs = stream({arguments})"]
    own = [each for each in report.entries if not (each.form and each.form.variant_of)]
    callee = f"model.entry({_literal(own[0].name)})" if len(own) > 1 else "model"
    return [*lines, f"outputs = {callee}({arguments})"]


def _arguments(entry: EntryInfo) -> list[str]:
    """What the caller passes. A list goes whole."""
    form = entry.form or CallForm()
    given = [name for name in entry.signature.input_names if name not in (SEED, *entry.state.values())]
    roots = {name: name.partition(".")[0] for name in given}
    names = (root if root in (*form.one_by_one, *form.packed) else name for name, root in roots.items())
    return [*dict.fromkeys(names), *form.settings]


def commands(path: str | None) -> list[str]:
    bundle = shlex.quote(f"./{path}" if path and path.startswith("-") else path or "bundle")
    return [f"modelport verify {bundle}", f"modelport run {bundle} --samples PATH"]


def _seconds(seconds: float) -> str:
    return f"{seconds:.1f}" if seconds < 0.95 else f"{seconds:.0f}"


def _literal(text: str) -> str:
    return repr(text) if '"' in text or "'" in text else f'"{repr(text)[1:-1]}"'


def mix(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} in {precision}" for precision, count in counts.items())


def likeness(report: Report) -> list[str]:
    """What `--like` did, and the two bundles' figures."""
    if (like := report.like) is None:
        return []
    extent = "" if like.changed_layers is None else f" in {like.changed_layers} layer(s)"
    lines = {
        "repeated": [f"Built like {like.bundle}, with no search."],
        "repaired": [f"The mix of {like.bundle} failed the gate, and was repaired{extent}."],
        "searched": [f"Searched, and did not follow {like.bundle}, since {like.reason}."],
    }[like.outcome]
    if like.settings:
        taken = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in like.settings.items())
        lines.append(f"Settings taken from it: {taken}")
    return [*lines, f"Before: {_figures(like.before)}", f"Now:    {_figures(like.after)}"]


def _figures(figures: Figures) -> str:
    parts = [
        figures.artifact,
        figures.latency_ms and f"{number(figures.latency_ms)} ms",
        figures.speedup and f"{speedup(figures.speedup)} its source",
        figures.size_bytes and size(figures.size_bytes),
        figures.snr_db is not None and f"SNR {decibels(figures.snr_db)}",
        figures.layers and f"layers: {mix(figures.layers)}",
    ]
    return ", ".join(str(part) for part in parts if part)


def build_lines(build: BuildRecord) -> list[str]:
    """Each entry's steps and mix. Neighbouring layers that are alike share a line."""
    lines = []
    for name, entry in build.entries.items():
        steps = [*entry.route, *entry.passes]
        words = [f"{each.step} ({repair})" if (repair := each.options.get("repair")) else each.step for each in steps]
        lines.append(f"{name} was built by {' > '.join(words)}")
        lines += [f"  layers: {mix(count_precisions(entry.layers))}"] * bool(entry.layers)
        runs = itertools.groupby(enumerate(entry.layers, 1), lambda each: (each[1].precision, each[1].method))
        for (precision, method), run in runs:
            (first, layer), *others = run
            place, what = (f"{first}-{first + len(others)}", "") if others else (str(first), layer.name)
            lines.append(f"    {place:>7}  {' '.join(filter(None, (precision, method))):14}  {what}".rstrip())
    return lines
