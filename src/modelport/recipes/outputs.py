"""Export into a private bundle, and hand its artifacts over as the plain files that a script's users expect."""

import argparse
import contextlib
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import modelport
from modelport.build.core.report import Report
from modelport.build.system.staging import staged_file
from modelport.recipes.folders import staged_saved_model
from modelport.runtime.cli.output import visible

MODEL_FILES = Path(__file__).with_name("model_files")
Stage = Callable[[Path], contextlib.AbstractContextManager[Path]]


@dataclass(frozen=True)
class Output:
    """`source` is copied to `path`. `status` is its artifact's; a file that is no artifact has none."""

    path: Path
    source: Path
    status: str | None = None


@dataclass(frozen=True)
class Exported:
    folder: Path
    report: Report

    def output(self, path: Path, candidate: str, file: str | None = None) -> Output:
        """The candidate's first entry, or the `file` beside it. It was verified on a GPU if its model is on one."""
        found = next(each for each in self.report.candidates if each.name in (candidate, f"{candidate}-cuda"))
        assert found.path is not None
        source = self.folder / found.path
        return Output(path, source.with_name(file) if file else source, found.status)


def tell(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


@contextlib.contextmanager
def exported(source: Any, samples: Any, flags: argparse.Namespace, **options: Any) -> Iterator[Exported]:
    """`options` are those of `modelport.export`. The bundle lasts as long as the block."""
    with tempfile.TemporaryDirectory(prefix="modelport-") as scratch:
        folder = Path(scratch) / "bundle"
        common: dict[str, Any] = {"python": flags.python, "threads": flags.threads, "progress": tell}
        report = modelport.export(source, samples, folder, **(common | options))
        for warning in report.warnings:
            tell(f"warning: {warning}")
        yield Exported(folder, report)


def check_writable(paths: Sequence[Path], stage: Stage = staged_file) -> None:
    """Refuse a path that could not be written, before any work is done."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise modelport.InputError(f"Two outputs are the same file: {', '.join(map(str, paths))}. Name each its own.")
    for path in paths:
        with contextlib.suppress(_Rehearsed), stage(path):
            raise _Rehearsed


class _Rehearsed(Exception):
    pass


def deliver(outputs: Sequence[Output], flags: argparse.Namespace) -> None:
    place(outputs)
    list_outputs(outputs, flags)


def place(outputs: Sequence[Output]) -> None:
    """Every file is staged before the first is replaced."""
    with contextlib.ExitStack() as stack:
        for output in outputs:
            if output.source.is_dir():
                shutil.copytree(output.source, stack.enter_context(staged_saved_model(output.path)), dirs_exist_ok=True)
            else:
                shutil.copyfile(output.source, stack.enter_context(staged_file(output.path)))


def list_outputs(outputs: Sequence[Output], flags: argparse.Namespace) -> None:
    if flags.json:
        print(json.dumps({"files": [{"path": str(each.path), "status": each.status} for each in outputs]}, indent=2))
    else:
        print(visible("\n".join(f"{each.path}  {each.status or ''}".rstrip() for each in outputs)))
