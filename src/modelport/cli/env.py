"""`modelport env`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from modelport.cli.output import print_table, progress
from modelport.core.environments import default_folder
from modelport.core.errors import InputError
from modelport.core.table import built_in

_ENVIRONMENTS = {name: each for backend in built_in() for name, each in backend.environments.items()}


def env(
    name: Annotated[str | None, Argument(metavar="[NAME]", help=", ".join(_ENVIRONMENTS))] = None,
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="Default: under ~/.local/share/modelport.")] = None,
    python: Annotated[str | None, Option(metavar="PATH", help="The interpreter to make it from.")] = None,
) -> None:
    """Create an environment with another version of a framework, and print its interpreter, for --python.

    One that exists already is only printed. With no NAME, list them.
    """
    from modelport.system.environment import create

    if name is None:
        print_table([[each, environment.purpose] for each, environment in _ENVIRONMENTS.items()])
        return
    if name not in _ENVIRONMENTS:
        raise InputError(f'There is no environment "{name}". Choose from {", ".join(_ENVIRONMENTS)}.')
    with progress() as show:
        interpreter = create(_ENVIRONMENTS[name], folder or default_folder(name), python, show)
    print(interpreter)
