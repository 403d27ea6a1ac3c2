"""`modelport env`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from modelport.build.core.table import Platform, built_in, records
from modelport.cli.output import print_table, progress
from modelport.runtime.core.errors import InputError
from modelport.runtime.system.workspace import default_folder

_ENVIRONMENTS = {name: each for backend in built_in() for name, each in backend.environments.items()}
_PLATFORMS = records(Platform, built_in())
_PURPOSES = {name: each.purpose for name, each in _ENVIRONMENTS.items()}
_PURPOSES |= {name: each.purpose for name, each in _PLATFORMS.items()}


def env(
    name: Annotated[str | None, Argument(metavar="[NAME]", help=", ".join(_PURPOSES))] = None,
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="Default: under ~/.local/share/modelport.")] = None,
    python: Annotated[str | None, Option(metavar="PATH", help="The interpreter to make it from.")] = None,
) -> None:
    """Create an environment with another version of a framework, and print its interpreter, for --python.

    For a --target, set up what stands in for it, and print its folder. One that exists already is only printed. With
    no NAME, list them.
    """
    from modelport.build.targets.environment import create
    from modelport.build.targets.platforms import emulator_for, folder_of

    if name is None:
        print_table(list(_PURPOSES.items()))
        return
    if name not in _PURPOSES:
        raise InputError(f'There is no environment "{name}". Choose from {", ".join(_PURPOSES)}.')
    if name in _PLATFORMS and python:
        raise InputError(f"{name} is not made from an interpreter. Drop --python.")
    with progress() as show:
        if name in _PLATFORMS:
            made = emulator_for(name).set_up(folder or folder_of(name), show)
        else:
            made = create(_ENVIRONMENTS[name], folder or default_folder(name), python, show)
    print(made)
