"""Reject an export that froze something which follows the input, whether or not a probe showed it."""

from modelport.build.core.job import Built
from modelport.build.reference.code import Code

_WAIVER = "or waive it with --allow-untaken-branches."


def judge_frozen(export: Built, code: Code, is_waived: bool) -> tuple[str | None, list[str]]:
    """The reason to reject it, and the warnings if that `is_waived`."""
    kept = set(export.kept_branches)
    branches = [each for each in code.untaken if not each.only_raises and not {"*", f"{each.file}:{each.line}"} & kept]
    # A branch that only skips needless work need not be kept. The checks on both its sides have shown that it does.
    skips = tuple(f"{place} " for place in code.turned) if export.does_all_work else ()
    values = [line for line in export.frozen_values if not line.startswith(skips)]
    if is_waived:
        warnings = [f"Waived: the artifact is wrong for any input that takes the other side of {b}" for b in branches]
        named = tuple(f"{each.file}:{each.line} " for each in branches)
        values = [line for line in values if not line.startswith(named)]
        return None, warnings + [f"Waived: the artifact holds one input's value in place of {line}" for line in values]
    if branches:
        lines = "".join(f"  {branch}\n" for branch in branches[:3])
        place = f"{branches[0].file}:{branches[0].line}"
        advice = f"  Add a sample that takes it, use --to ts-script, {_WAIVER}"
        return f"tracing froze a branch at {place}, whose other side no probe took\n{lines}{advice}", []
    if values:
        lines = "".join(f"  {line}\n" for line in values[:3])
        advice = f"  Keep it a tensor there, use --to ts-script, {_WAIVER}"
        return f"tracing froze a value that the model reads out of its input\n{lines}{advice}", []
    return None, []
