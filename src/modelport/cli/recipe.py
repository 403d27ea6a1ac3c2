"""`modelport recipe`."""

import importlib
from typing import Annotated

from typer import Argument, Context

from modelport.recipes import MODULES
from modelport.runtime.core.errors import InputError


def recipe(context: Context, name: Annotated[str, Argument(metavar="NAME", help=", ".join(MODULES))]) -> None:
    """Replace a well-known export script: its flags and its files, verified.

    `modelport recipe NAME --help` lists a recipe's flags.
    """
    if name.replace("_", "-") not in MODULES:
        raise InputError(f'There is no recipe "{name}". Choose from {", ".join(MODULES)}.')
    importlib.import_module(f"modelport.recipes.{MODULES[name.replace('_', '-')]}").main(context.args)
