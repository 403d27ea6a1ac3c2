"""The `modelport` command. Each module parses, calls the API and prints; heavy imports wait until a command runs."""

from __future__ import annotations

import signal
import sys
from typing import Annotated

import typer

import modelport
from modelport.cli import (
    batch,
    bench,
    build,
    cache,
    diff,
    doctor,
    env,
    inspect,
    latency,
    package,
    recipe,
    run,
    serve,
    tune,
    verify,
)
from modelport.cli.output import print_error
from modelport.runtime.core.errors import ModelportError

app = typer.Typer(
    help=modelport.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_WITH_MODEL_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}
for _command in (build.optimize, build.export):
    app.command(context_settings=_WITH_MODEL_FLAGS)(_command)
for _other in (verify.verify, tune.tune, run.run, serve.serve, bench.bench, inspect.inspect, package.package):
    app.command()(_other)
app.command()(batch.batch)
app.command(context_settings=_WITH_MODEL_FLAGS)(diff.diff)
app.command(context_settings=_WITH_MODEL_FLAGS | {"allow_interspersed_args": False})(recipe.recipe)
app.add_typer(latency.app, name="latency")
app.command()(doctor.doctor)
app.command()(env.env)
app.command()(cache.cache)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"modelport {modelport.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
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
