"""The closing table.

It is laid out here, since a rich table cannot run a sentence under a row, and a column of reasons does not fit in 80.
"""

from __future__ import annotations

import textwrap

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from modelport.core.report import Candidate, Report
from modelport.report import wording

_STYLES = {"verified": "green", "rejected": "red", "failed": "red", "not-run": "yellow", "unjudged": "yellow"}
_GAP = "  "


def print_report(report: Report, console: Console) -> None:
    _say(console, f"{report.source.name} on {wording.conditions(report)}", "bold")
    console.print()
    _print_table(report, console)
    if report.chosen is None:
        _print_reasons(report, console)
    _print_branches(report, console)
    if report.warnings:
        console.print()
    for warning in report.warnings:
        _say(console, f"warning: {warning}", "yellow")
    console.print()
    if report.chosen is None:
        _say(console, "No artifact was chosen, so nothing was written.", "bold red")
        return
    _say(console, f"Chose {report.chosen} (*). To use it:", "bold")
    console.print()
    for line in wording.usage(report, report.output):
        console.print(Text(_safe(console, line), "cyan"), soft_wrap=True)


def _print_table(report: Report, console: Console) -> None:
    source, absent = report.source, wording.ABSENT
    baseline = wording.speedup(None if source.latency_ms is None and source.throughput is None else 1)
    rows = [
        ["", "status", wording.speed_heading(report), "speed-up", "size", "SNR", "agree"],
        [f"  {source.framework}", "source", wording.speed(report, source), baseline, wording.size(source.size_bytes)],
        *(_cells(report, candidate) for candidate in report.candidates),
    ]
    rows = [[_safe(console, cell) for cell in row] + [absent] * (len(rows[0]) - len(row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    widths[0] = max(2, min(widths[0], console.width - sum(widths[1:]) - len(_GAP) * len(widths[1:])))

    _print_row(console, rows[0], widths, "bold")
    _print_row(console, rows[1], widths, "")
    for candidate, row in zip(report.candidates, rows[2:], strict=True):
        _print_row(console, row, widths, "bold" if candidate.name == report.chosen else "")
        if candidate.metric:
            _say(console, wording.metric(candidate.metric), "dim", indent=4)
        for stream in candidate.streams:
            _say(console, wording.stream(stream), "dim", indent=4)
        if reason := wording.first_reason(candidate):
            _say(console, reason, "dim", indent=4)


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


def _print_reasons(report: Report, console: Console) -> None:
    for candidate in report.candidates:
        reason = (candidate.reason or "").strip()
        if candidate.status in ("rejected", "failed") and "\n" in reason:  # The table has all of a shorter one.
            console.print()
            _say(console, f"{candidate.name} {candidate.status}: {reason}")


def _print_branches(report: Report, console: Console) -> None:
    for entry in report.entries:
        if entry.untaken_branches:
            console.print()
            _say(console, f"Branches of {entry.name} that went only one way; the other is unverified:", "yellow")
        for branch in entry.untaken_branches:
            _say(console, f"{branch}  (on {branch.depends_on}{'; only raises' * branch.only_raises})", indent=2)


def _say(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    """Wrap at spaces only, so that a path or a flag can still be copied or searched for."""
    for line in _safe(console, text).split("\n"):
        margin = " " * (indent + len(line) - len(line.lstrip()))
        wrapper = textwrap.TextWrapper(
            max(console.width, 20), margin, margin + _GAP, break_long_words=False, break_on_hyphens=False
        )
        console.print(Text(wrapper.fill(line.strip()), style), soft_wrap=True)


def _safe(console: Console, text: str) -> str:
    return wording.visible(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
