"""`modelport inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from modelport.cli import flags
from modelport.cli.output import print_json
from modelport.runtime.cli.output import say


def inspect(
    path: Annotated[Path, Argument(metavar="PATH", help="A bundle, a SavedModel or a model file.")],
    as_json: flags.Json = False,
) -> None:
    """The signature, size and operators of a bundle or a model file, and how a bundle was built."""
    import dataclasses

    from modelport.build.examine.describe import describe
    from modelport.build.report.wording import build_lines, size

    found = describe(path)
    if as_json:
        print_json(dataclasses.asdict(found))
        return
    say(f"{path}: {found.kind}")
    for name, signature in found.entries.items():
        say(f"\n{name}")
        for direction, specs in (("in ", signature.inputs), ("out", signature.outputs)):
            for spec in specs:
                say(f"  {direction}  {spec}")
        for axis, bounds in signature.axes.items():
            probed = f", probed from {bounds.probed[0]} to {bounds.probed[-1]}" if bounds.probed else ""
            say(f"  axis {axis}: {bounds}{probed}")
    for artifact in found.artifacts:
        say(f"\n{artifact.name}: {', '.join([*artifact.notes, size(artifact.size_bytes)])}")
        if artifact.operators:
            say("  " + ", ".join(f"{name} ×{count}" for name, count in artifact.operators.items()))
        for line in build_lines(artifact.build) if artifact.build else ():
            say(f"  {line}")
    if found.constants:
        say(f"\nconstants: {found.constants}")
    if found.assets:
        say(f"\nassets: {', '.join(found.assets)}")
