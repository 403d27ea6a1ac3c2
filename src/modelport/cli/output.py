"""Tables, JSON and progress."""

import contextlib
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from modelport.runtime.cli.output import say, visible

_HEARTBEAT_SECONDS = 20


def print_json(data: Any) -> None:
    print(json_text(data, indent=2))


def json_text(data: Any, indent: int | None = None) -> str:
    """A byte of a file's name that is not UTF-8 becomes the escape that `os.fsencode` turns back into it."""
    return json.dumps(data, indent=indent, ensure_ascii=False).encode(errors="backslashreplace").decode()


def print_table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [c.rjust(w) if n in right else c.ljust(w) for n, (c, w) in enumerate(zip(row, widths, strict=True))]
        say("  ".join(cells).rstrip())


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal; elsewhere a line for each step, repeated while a step lasts."""
    started, current = time.monotonic(), "Starting"
    spinner = None
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        spinner = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        spinner.add_task(current)

    def show(step: str) -> None:
        nonlocal current
        current = visible(step)
        if spinner:
            spinner.update(spinner.task_ids[0], description=current)
        else:
            print(f"[{time.monotonic() - started:4.0f} s] {current}", file=sys.stderr, flush=True)

    done = threading.Event()

    def beat() -> None:
        last = None
        while not done.wait(_HEARTBEAT_SECONDS):
            if current == last:
                show(current)
            last = current

    threading.Thread(target=beat, daemon=True).start()
    try:
        with spinner or contextlib.nullcontext():
            yield show
    finally:
        done.set()
