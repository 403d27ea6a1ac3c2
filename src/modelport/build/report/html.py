"""The report as one page that needs no network and no script."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from modelport.build.core.report import Report
from modelport.build.report import plot, wording
from modelport.runtime.cli.output import visible

_ABSOLUTE = re.compile(r"""(?<![\w./:~-])(/[^\s/"'()<>]+)(?:/[^\s/"'()<>]+)*/(?=[^\s/])""")
_USUAL_ROOTS = ("/home", "/Users", "/root", "/tmp", "/var", "/usr", "/opt", "/mnt")


def render_template(name: str, folders: Sequence[str] = (), **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("modelport.build.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=functools.partial(_shown, folders),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name).render(**values)


def render_html(report: Report) -> str:
    bundle = report.output and Path(report.output).absolute().name
    return render_template(
        "report.html.jinja",
        _known_folders(report),
        report=report,
        chosen=next((candidate for candidate in report.candidates if candidate.name == report.chosen), None),
        usage="\n".join(wording.usage(report, bundle)),
        commands="\n".join(wording.commands(bundle)),
        plot=plot.lay_out(report),
        frame=plot,
        say=wording,
    )


def _known_folders(report: Report) -> list[str]:
    """Folders that are cut out by name, since a pattern cannot tell where a path with spaces ends."""
    paths = [report.output or "", report.source.name]
    paths += [branch.file for entry in report.entries for branch in entry.untaken_branches]
    folders = {Path(path).parent for path in paths if Path(path).is_absolute()} | {Path.cwd()}
    return sorted((f"{folder}/" for folder in folders if len(folder.parts) > 2), key=len, reverse=True)


def _shown(folders: Sequence[str], value: object) -> object:
    """Every value on the page passes through here. The page travels with the bundle, so paths lose their folders."""
    if isinstance(value, float):
        return round(value, 1)
    if type(value) is not str:
        return value
    for folder in folders:
        value = value.replace(folder, "")
    return visible(_ABSOLUTE.sub(_without_folder, value))


def _without_folder(match: re.Match[str]) -> str:
    # ONNX names its nodes like paths ("/encoder/layer.0/MatMul"), and those have to stay.
    return "" if match[1] in _USUAL_ROOTS or os.path.lexists(match[1]) else match[0]
