"""Parse a recipe's flags as the script that it replaces did."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from modelport.runtime.core.errors import InputError


class Parser(argparse.ArgumentParser):
    """Takes each long flag with underscores or dashes, and no abbreviations. Adds the flags of every recipe."""

    def __init__(self, recipe: str, description: str | None) -> None:
        super().__init__(f"modelport recipe {recipe}", description=description, allow_abbrev=False)
        self.add_argument(
            "--samples", type=Path, metavar="PATH", help="real inputs, to verify and judge lossy files on"
        )
        self.add_argument("--python", metavar="PATH", help="load and run the model under this interpreter")
        self.add_argument("--threads", type=int, metavar="N", help="threads for verification")
        self.add_argument("--json", action="store_true", help="list the files as JSON, and nothing else, on stdout")

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        spelt = {flag.replace("_", "-"): flag for flag in self._option_string_actions if flag.startswith("--")}
        words = [word.partition("=") for word in args or ()]
        respelt = [spelt.get(flag.replace("_", "-"), flag) + equals + value for flag, equals, value in words]
        return super().parse_known_args(respelt, namespace)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")
