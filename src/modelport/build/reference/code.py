"""What the probes found out about the model's own code."""

import hashlib
import linecache
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from modelport.build.core.report import Branch
from modelport.build.reference.probes import Prober
from modelport.build.sources.watch import Condition


@dataclass(frozen=True)
class Code:
    """The model's own code. `settled` and `unsettled` are the conditions that the input has no say in, and has."""

    files: tuple[str, ...] = ()
    settled: tuple[tuple[str, int], ...] = ()
    unsettled: tuple[tuple[str, int], ...] = ()
    untaken: tuple[Branch, ...] = ()
    lines_run: dict[str, tuple[int, ...]] = field(default_factory=dict)
    turned: tuple[str, ...] = ()  # The branches that the probes took both ways, as `file:line`.


def describe_code(prober: Prober, conditions: Sequence[Condition]) -> Code:
    history = prober.history
    lines: dict[str, set[int]] = {}
    for _, run in history.runs:
        for file, numbers in run.lines.items():
            lines.setdefault(file, set()).update(numbers)
    # A bare flag tells nothing of where it came from, so its line is settled only by a number that never moved.
    measured, unknown = set[tuple[str, int]](), set[tuple[str, int]]()
    for _, run in history.runs:
        unknown |= run.open_lines
        for number, seen in run.observations.items():
            place = conditions[number].file, conditions[number].line
            (unknown if seen[0].gap is None else measured).add(place)
    untaken: dict[tuple[str, int], Branch] = {}
    for each in history.one_sided(prober.base, prober.axes):
        condition = conditions[each.number]
        place, harmless = (condition.file, condition.line), condition.harmless[not each.outcome]
        if not all(condition.harmless) and (place not in untaken or untaken[place].only_raises):
            code = linecache.getline(*place).strip()
            untaken[place] = Branch(Path(condition.file).name, condition.line, code, each.depends_on, harmless)
    # Such as `if n > 0`: the input moves it, but only a size outside the signature could turn it.
    turning = {n for n in history.dependent() if conditions[n].is_loop or history.has_turned(n)}
    turning |= {each.number for each in history.one_sided(prober.base, prober.axes)}
    unsettled = {(conditions[n].file, conditions[n].line) for n in turning}
    turned = {(conditions[n].file, conditions[n].line) for n in history.dependent() if history.has_turned(n)}
    return Code(
        tuple(sorted(lines)),
        tuple(sorted(measured - unknown - unsettled)),
        tuple(sorted(unsettled)),
        tuple(untaken[place] for place in sorted(untaken)),
        {Path(file).name: tuple(sorted(numbers)) for file, numbers in lines.items()},
        tuple(sorted(f"{Path(file).name}:{line}" for file, line in turned - untaken.keys())),
    )


def hash_code(code: Code) -> str:
    text = "".join(line for file in code.files for line in linecache.getlines(file))
    return hashlib.sha256(text.encode()).hexdigest()


def merge_code(codes: Sequence[Code]) -> Code:
    """What a repair needs to know of several entries at once."""
    unsettled = {place for code in codes for place in code.unsettled}
    settled = {place for code in codes for place in code.settled} - unsettled
    files = {file for code in codes for file in code.files}
    return Code(tuple(sorted(files)), tuple(sorted(settled)), tuple(sorted(unsettled)))
