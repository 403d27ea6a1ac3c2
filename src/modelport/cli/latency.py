"""`modelport latency`: calibrate, predict, evaluate and import."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

from modelport.cli import flags
from modelport.cli.output import print_json, print_table, progress
from modelport.runtime.cli.flags import Threads
from modelport.runtime.cli.output import plain_warnings, say, warn
from modelport.runtime.core.errors import InputError

app = typer.Typer(
    help="Predict latency on a device without running the model.", no_args_is_help=True, rich_markup_mode=None
)

Output = Annotated[Path, Option("--output", "-o", metavar="PROFILE", help="The device profile to write, as JSON.")]
ProfileFlag = Annotated[str, Option("--profile", metavar="PATH|URL", help="A device profile.")]
Checksum = Annotated[str | None, Option("--sha256", metavar="HEX", help="The checksum that the profile must have.")]
Shapes = Annotated[
    list[str] | None, Option("--shape", metavar="NAME=1,3,224,224", help="An input's shape. Repeatable.")
]
Precision = Annotated[
    str | None,
    Option(metavar="fp32|int8", help="The plain export, or every layer in int8. Default: the likely winner."),
]

_LISTED = 12


@app.command()
def calibrate(
    output: Output,
    budget: Annotated[float, Option(metavar="SECONDS", help="Time to spend.")] = 600,
    threads: Threads = None,
    force: Annotated[bool, Option("--force", help="Start afresh, in place of adding to the profile.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Time ONNX Runtime's kernels and modelport's here, and write a device profile. A rerun adds to it."""
    from modelport.latency.calibrate import calibrate
    from modelport.runtime.system.cpu import default_threads

    if not 1 <= budget <= 1e7:
        raise InputError(f"--budget is {budget:g}. Give a number of seconds, 1 or more.")
    with progress() as show:
        profile = calibrate(output.expanduser(), budget, threads or default_threads(), force, show)
    figures = {name: getattr(profile, name) for name in ("networks", "seconds", "error", "unscaled_error", "errors")}
    _describe(output, profile, as_json, figures)
    if not as_json:
        margins = f"±{profile.unscaled_error:.0%}, or ±{profile.error:.0%} with --rescale"
        say(f"From {profile.networks} networks in {profile.seconds:.0f} s. Intervals will be {margins}.")


@app.command("import")
def import_table(
    table: Annotated[Path, Argument(metavar="TABLE", help="A PaddleSlim latency table: text, or .pkl.")],
    output: Output,
    force: Annotated[bool, Option("--force", help="Replace an existing profile.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Make a device profile from one of PaddleSlim's latency tables."""
    from modelport.latency import paddleslim
    from modelport.latency.profile import check_replaceable, write_profile

    check_replaceable(output)
    if output.exists() and not force:
        raise InputError(f"{output} already exists. Use --force to replace it, or choose another output.")
    profile, left_out = paddleslim.import_table(table)
    write_profile(output, profile)
    if left_out:
        warn(f"Left out, as unknown or of unknown size: {', '.join(f'{op} ×{n}' for op, n in left_out.most_common())}.")
    _describe(output, profile, as_json, {"left_out": left_out})


def _describe(path: Path, profile: Any, as_json: bool, more: dict[str, Any]) -> None:
    rows = sum(len(table.rows) for table in profile.tables.values())
    if as_json:
        facts = {"profile": str(path), "runtime": profile.runtime, "cpu": str(profile.cpu), "threads": profile.threads}
        print_json(facts | {"kinds": len(profile.tables), "timings": rows} | more)
    else:
        say(f"{path}: {rows} timings of {len(profile.tables)} kinds, in {profile.runtime} on {profile.cpu.name}.")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def predict(
    context: Context,
    model: Annotated[str, Argument(metavar="MODEL", help="Any source that export takes, or a bundle.")],
    profile: ProfileFlag,
    sha256: Checksum = None,
    shape: Shapes = None,
    samples: flags.Samples = None,
    precision: Precision = None,
    method: Annotated[
        str, Option(metavar="regressor|table", help="table is look-up and neighbours alone.")
    ] = "regressor",
    rescale: Annotated[bool, Option("--rescale", help="Scale to this machine's speed at this moment.")] = False,
    entry: Annotated[str | None, Option(metavar="NAME", help="A submodule, method or signature.")] = None,
    sample_rate: flags.SampleRate = None,
    text_column: flags.TextColumn = None,
    python: flags.Python = None,
    as_json: flags.Json = False,
) -> None:
    """The total, its interval and each kernel's time. Other flags go to the model file's functions."""
    import dataclasses

    from modelport.build.report.wording import number
    from modelport.latency.predictor import LatencyPredictor, load_graph
    from modelport.latency.sizes import parse_shapes

    options: Any = {"shapes": parse_shapes(shape or ()), "precision": precision, "entry": entry, "python": python}
    options |= {"sample_rate": sample_rate, "text_column": text_column}
    with plain_warnings(), progress() as show:
        predictor = LatencyPredictor(profile, sha256)
        graph = load_graph(predictor, model, samples, options | {"progress": show}, context.args)
    if rescale:
        predictor.rescale()
    how: Any = method.lower()
    found = predictor.predict(graph, method=how)
    for warning in found.warnings:
        warn(warning)
    if as_json:
        print_json(dataclasses.asdict(found) | {"shapes": graph.shapes})
        return
    at = ", ".join(f"{name}{sizes}" for name, sizes in graph.shapes.items())
    interval = f"{number(found.low_ms)} to {number(found.high_ms)}"
    say(f"{number(found.latency_ms)} ms ({interval}) at {at}, as {found.artifact}")
    if rescale:
        say(f"At the machine's present speed, which is {found.scale:.2f}× the usual time for this model.")
    slowest = sorted(found.kernels, key=lambda kernel: -kernel.latency_ms)
    rows = [[number(k.latency_ms), f"{k.latency_ms / found.latency_ms:.0%}", k.kind, k.basis, k.name] for k in slowest]
    say()
    print_table([["ms", "share", "kernel", "from", "node"], *rows[:_LISTED]], right=(0, 1))
    if rest := slowest[_LISTED:]:
        say(f"{len(rest)} more take {number(sum(kernel.latency_ms for kernel in rest))} ms. --json lists them all.")


@app.command()
def evaluate(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Sources, bundles, or folders of .onnx files.")],
    profile: ProfileFlag,
    output: Annotated[Path, Option("--output", "-o", metavar="PLOT", help="An .html or .svg file.")] = Path(
        "latency.html"
    ),
    sha256: Checksum = None,
    shape: Shapes = None,
    samples: flags.Samples = None,
    precision: Precision = None,
    budget: Annotated[
        float | None, Option(metavar="SECONDS", min=0.1, help="Time to measure for. Default: 2 a model.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace a file that is not an earlier plot.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Measure models on this machine, and plot that against their predictions."""
    import contextlib
    import tempfile

    from modelport.build.system.staging import staged_file
    from modelport.latency import evaluate, page
    from modelport.latency.download import open_profile
    from modelport.latency.predict import Estimator
    from modelport.latency.prepare import prepared
    from modelport.latency.sizes import parse_shapes

    page.check_output(output, force)
    options: Any = {"shapes": parse_shapes(shape or ()), "precision": precision}
    with plain_warnings(), progress() as show, contextlib.ExitStack() as stack:
        estimator, subjects = Estimator(open_profile(profile, sha256)), list[evaluate.Subject]()
        evaluate.check_device(estimator.profile, "evaluate")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="modelport-")))
        for model in [file for each in models for file in _onnx_files(each) or [each]]:
            show(f"Loading {model}")
            found = stack.enter_context(prepared(estimator, model, samples, options))
            (path := folder / f"{len(subjects)}.onnx").write_bytes(found.proto.SerializeToString())
            subjects.append(evaluate.Subject(Path(model).name, path, found.weights or folder, found.graph.kernels))
            found.proto.Clear()
        result = evaluate.evaluate(estimator, subjects, folder, budget / len(subjects) if budget else 2.0, show)
    with staged_file(output) as staged:
        staged.write_text(page.render(result, as_svg=output.suffix.lower() == ".svg"), "utf-8")
    if as_json:
        print(result.to_json())
        return
    print_table(page.model_rows(result), right=(1, 2, 3))
    say()
    print_table(page.score_rows(result), right=(1, 2, 3, 4))
    say(f"\n{result.covered:.0%} of the measurements lie in their intervals. The plot is {output}.")


def _onnx_files(location: str) -> list[str]:
    from modelport.runtime.bundle.open import is_bundle

    if not Path(location).is_dir() or is_bundle(location) or Path(location, "config.json").exists():
        return []
    return sorted(str(path) for path in Path(location).iterdir() if path.suffix.lower() == ".onnx")
