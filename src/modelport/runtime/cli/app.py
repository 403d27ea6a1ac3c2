"""What every `modelport` command has in common: its help, and how it ends."""

import signal
import sys

import typer

from modelport.runtime.cli.output import print_error
from modelport.runtime.core.errors import ModelportError


def new_app(help: str | None) -> typer.Typer:
    return typer.Typer(
        help=help,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def run_app(app: typer.Typer) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that work folders are removed on the way out.
    try:
        app(prog_name="modelport")
    except ModelportError as error:
        print_error(str(error))
        sys.exit(error.exit_status)
    except OSError as error:
        print_error(f"{error.filename or 'A file operation failed'}: {error.strerror or error}.")
        sys.exit(2)
    except UnicodeEncodeError as error:
        print_error(f"This locale's encoding, {error.encoding}, cannot write {error.object[-80:]!a}. Set PYTHONUTF8=1.")
        sys.exit(2)
