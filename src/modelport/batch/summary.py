"""A batch's results as JSON, as a spreadsheet and as a page."""

import contextlib
import csv
import dataclasses
import io
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from modelport.batch.job import JobResult
from modelport.build.report import wording
from modelport.build.report.html import render_template
from modelport.build.system.staging import staged_file
from modelport.runtime.cli.output import visible

NAMES = ("summary.json", "summary.csv", "summary.html")
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001 - Excel takes the wide forms too


def counts(results: Sequence[JobResult]) -> dict[str, int]:
    found = Counter(result.status for result in results)
    reused = sum(each.reused for each in results)
    return {"done": found["done"], "reused": reused, "failed": found["failed"], "pending": found["pending"]}


def headline(results: Sequence[JobResult]) -> str:
    found = counts(results)
    reused = f" ({found['reused']} from an earlier run)" if found["reused"] else ""
    pending = f", {found['pending']} not reached" if found["pending"] else ""
    return f"{found['done']} done{reused}, {found['failed']} failed{pending}"


def as_json(results: Sequence[JobResult]) -> str:
    return json.dumps(counts(results) | {"jobs": list(map(dataclasses.asdict, results))}, indent=2)


def as_csv(results: Sequence[JobResult]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(field.name for field in dataclasses.fields(JobResult))
    writer.writerows(map(_cell, vars(result).values()) for result in results)
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str | tuple):
        return value
    text = visible(value if isinstance(value, str) else "\n".join(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def write_summary(folder: Path, title: str, results: Sequence[JobResult]) -> None:
    page = render_template("batch.html.jinja", title=title, headline=headline(results), results=results, say=wording)
    # Without the byte-order mark, Excel misreads all but ASCII.
    contents = (as_json(results) + "\n").encode(), as_csv(results).encode("utf-8-sig"), page.encode()
    with contextlib.ExitStack() as stack:
        for name, content in zip(NAMES, contents, strict=True):
            stack.enter_context(staged_file(folder / name)).write_bytes(content)
