"""`modelport env`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from modelport.cli.output import print_table, progress
from modelport.core.environments import ENVIRONMENTS, default_folder
from modelport.core.errors import InputError


def env(
    name: Annotated[str | None, Argument(metavar="[NAME]", help=", ".join(ENVIRONMENTS))] = None,
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="Default: under ~/.local/share/modelport.")] = None,
    python: Annotated[str | None, Option(metavar="PATH", help="The interpreter to make it from.")] = None,
) -> None:
    """Create an environment with another version of a framework, and print its interpreter, for --python.

    One that exists already is only printed. With no NAME, list them.
    """
    from modelport.system.environment import create

    if name is None:
        print_table([[each, environment.purpose] for each, environment in ENVIRONMENTS.items()])
        return
    if name not in ENVIRONMENTS:
        raise InputError(f'There is no environment "{name}". Choose from {", ".join(ENVIRONMENTS)}.')
    with progress() as show:
        interpreter = create(ENVIRONMENTS[name], folder or default_folder(name), python, show)
    print(interpreter)
