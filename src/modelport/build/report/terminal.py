"""The closing table.

It is laid out here, since a rich table cannot run a sentence under a row, and a column of reasons does not fit in 80.
"""

import textwrap

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from modelport.build.core.report import Candidate, Report
from modelport.build.report import wording
from modelport.runtime.cli.output import visible

_STYLES = {"verified": "green", "rejected": "red", "failed": "red", "not-run": "yellow", "unjudged": "yellow"}
_GAP = "  "
_ASCII_FALLBACKS = {"×": "x", "…": "..."}
_FAULTS = ("rejected", "failed")
# The status says as much, so on a short line these give way to the figure that follows them.
_LEAD_INS = ("not tried: ", "dropped before verification: ")


def print_report(report: Report, console: Console) -> None:
    _say(console, f"{report.source.name} on {wording.conditions(report)}", "bold")
    console.print()
    cut = _print_table(report, console)
    if report.chosen is None:
        _print_reasons(cut, console)
    elif any(candidate.status in _FAULTS for candidate in cut):
        console.print()
        _say(console, "report.html in the bundle has the whole reasons.", "dim")
    _print_branches(report, console)
    if warnings := wording.warnings(report):
        console.print()
    for warning in warnings:
        _say(console, f"warning: {warning}", "yellow")
    console.print()
    _print_time(report, console)
    for line in wording.likeness(report):
        _say(console, line)
    if target := wording.target(report):
        _say(console, target)
    if report.chosen is None:
        _say(console, "No artifact was chosen, so nothing was written.", "bold red")
        return
    _say(console, f"Chose {report.chosen} (*). To use it:", "bold")
    console.print()
    for line in wording.usage(report, report.output):
        console.print(Text(_safe(console, line), "cyan"), soft_wrap=True)


def _print_table(report: Report, console: Console) -> list[Candidate]:
    """Returns the candidates whose reasons it could not show whole."""
    candidates = wording.ranked(report)
    source, absent = report.source, wording.ABSENT
    baseline = wording.speedup(None if source.latency_ms is None and source.throughput is None else 1)
    rows = [
        ["", "status", wording.speed_heading(report), "speed-up", "size", "SNR", "agree"],
        [f"  {source.framework}", "source", wording.speed(report, source), baseline, wording.size(source.size_bytes)],
        *(_cells(report, candidate) for candidate in candidates),
    ]
    rows = [[_safe(console, cell) for cell in row] + [absent] * (len(rows[0]) - len(row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    widths[0] = max(2, min(widths[0], console.width - sum(widths[1:]) - len(_GAP) * len(widths[1:])))

    heading, source_row, *candidate_rows = rows
    _print_row(console, heading, widths, "bold")
    if not any(candidate.name == report.chosen for candidate in candidates):
        _print_row(console, source_row, widths, "")
    cut = []
    for candidate, row in zip(candidates, candidate_rows, strict=True):
        is_chosen = candidate.name == report.chosen
        if is_chosen or candidate.path is not None:
            _print_row(console, row, widths, "bold" if is_chosen else "")
            _print_details(console, candidate)
            is_whole = True
        else:
            is_whole = _print_loser(console, row, widths, wording.first_reason(candidate))
        if not is_whole or "\n" in (candidate.reason or "").strip():
            cut.append(candidate)
        if is_chosen:
            _print_row(console, source_row, widths, "")
            for line in wording.generation(source):
                _say(console, line, "dim", indent=4)
    return cut


def _cells(report: Report, candidate: Candidate) -> list[str]:
    return [
        f"{'*' if candidate.name == report.chosen else ' '} {candidate.name}",
        candidate.status,
        wording.speed(report, candidate),
        wording.speedup(candidate.speedup),
        wording.size(candidate.size_bytes),
        wording.decibels(candidate.snr_db),
        wording.agreement(candidate),
    ]


def _print_row(console: Console, row: list[str], widths: list[int], style: str) -> None:
    name, status, *numbers = row
    if cell_len(name) > widths[0]:  # A name is what --artifact takes, so it gets its own line rather than being cut.
        console.print(Text(name, style), soft_wrap=True)
        name = ""
    line = Text(name + " " * (widths[0] - cell_len(name)) + _GAP, style)
    line.append(status.ljust(widths[1]), _STYLES.get(status))
    line.append("".join(_GAP + cell.rjust(width) for cell, width in zip(numbers, widths[2:], strict=True)))
    console.print(line, soft_wrap=True)


def _print_details(console: Console, candidate: Candidate) -> None:
    if candidate.metric:
        _say(console, wording.metric(candidate.metric), "dim", indent=4)
    for line in (*wording.generation(candidate), *wording.neighbours(candidate), *wording.worst_samples(candidate)[:1]):
        _say(console, line, "dim", indent=4)
    for stream in candidate.streams:
        _say(console, wording.stream(stream), "dim", indent=4)
    if reason := wording.first_reason(candidate):
        _say(console, reason, "dim", indent=4)


def _print_loser(console: Console, row: list[str], widths: list[int], reason: str) -> bool:
    """Print exactly one line, and return whether all of `reason` is on it."""
    name, status, speed = row[:3]
    figures = Text(_GAP)
    figures.append(status.ljust(widths[1]), _STYLES.get(status))
    if speed != wording.ABSENT:
        figures.append(_GAP + speed.rjust(widths[2]))
    name = _fitted(console, name.replace("\n", " "), console.width - figures.cell_len)
    line = Text(name + " " * (widths[0] - cell_len(name))) + figures
    reason = _prose(console, reason)
    room = console.width - line.cell_len - len(_GAP)
    shown = reason
    if cell_len(reason) > room:
        for lead_in in _LEAD_INS:
            shown = shown.removeprefix(lead_in)
        shown = _fitted(console, shown, room)
    line.append(_GAP + shown, "dim")
    line.rstrip()
    console.print(line, soft_wrap=True)
    return shown == reason


def _fitted(console: Console, text: str, width: int) -> str:
    if cell_len(text) <= width:
        return text
    ellipsis = _prose(console, "…")
    if width < len(ellipsis):
        return ""
    return set_cell_size(text, width - len(ellipsis)).rstrip() + ellipsis


def _print_reasons(candidates: list[Candidate], console: Console) -> None:
    for candidate in candidates:
        console.print()
        _say(console, f"{candidate.name} {candidate.status}: {(candidate.reason or '').strip()}")


def _print_time(report: Report, console: Console) -> None:
    """Wrap between phases, so that each stays beside its seconds."""
    line, *phases = wording.took(report).split(", ")
    for phase in phases:
        if cell_len(f"{line}, {phase},") > console.width:
            _say(console, f"{line},", "dim")
            line = _GAP + phase
        else:
            line = f"{line}, {phase}"
    if line:
        _say(console, line, "dim")


def _print_branches(report: Report, console: Console) -> None:
    for entry in report.entries:
        if entry.untaken_branches:
            console.print()
            _say(console, f"Branches of {entry.name} that went only one way; the other is unverified:", "yellow")
        for branch in entry.untaken_branches:
            _say(console, f"{branch}  (on {branch.depends_on}{'; only raises' * branch.only_raises})", indent=2)


def _say(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    """Wrap at spaces only, so that a path or a flag can still be copied or searched for."""
    for line in _prose(console, text).split("\n"):
        margin = " " * (indent + len(line) - len(line.lstrip()))
        wrapper = textwrap.TextWrapper(
            max(console.width, 20), margin, margin + _GAP, break_long_words=False, break_on_hyphens=False
        )
        console.print(Text(wrapper.fill(line.strip()), style), soft_wrap=True)


def _prose(console: Console, text: str) -> str:
    """Not for code, where an escape keeps a character's meaning and an ASCII fallback would change it."""
    for sign, fallback in _ASCII_FALLBACKS.items():
        if not sign.encode(console.encoding, "ignore"):
            text = text.replace(sign, fallback)
    return _safe(console, text)


def _safe(console: Console, text: str) -> str:
    return visible(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
