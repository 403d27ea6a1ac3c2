"""The `modelport` command. Each module parses, calls the API and prints; heavy imports wait until a command runs."""

from __future__ import annotations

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
    tune,
    verify,
)
from modelport.runtime.cli import serve
from modelport.runtime.cli.app import new_app, run_app

app = new_app(modelport.__doc__)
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
    run_app(app)
