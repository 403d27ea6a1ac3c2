"""`modelport optimize` and `modelport export`, which take nearly the same flags."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Context, Exit, Option

from modelport.build.core.table import Format, built_in, records
from modelport.cli import flags
from modelport.cli.output import progress
from modelport.runtime.cli.flags import Device, Threads
from modelport.runtime.cli.output import print_error
from modelport.runtime.core.errors import VerificationError

Names = list[str] | None
_FORMATS = ", ".join(records(Format, built_in()))


def _shared(
    context: Context,
    source: flags.Source,
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The bundle to write: a folder or .tar.gz.")],
    samples: flags.Samples = None,
    precision: Annotated[
        Names, Option(metavar="P[,P]", help="fp32, fp16, bf16, int8, int4 or, on a GPU, tf32.")
    ] = None,
    threads: Threads = None,
    device: Device = None,
    budget: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Time for the search. Default: 220; to generate, 600; with images, 1800."),
    ] = None,
    opset: Annotated[int | None, Option(metavar="N", help="The ONNX opset to export. Default: 18.")] = None,
    max_batch_size: Annotated[int | None, Option(metavar="N", help="TensorRT: the largest batch to build for.")] = None,
    workspace: Annotated[int | None, Option(metavar="BYTES", help="TensorRT: the most scratch memory to use.")] = None,
    valid_targets: Annotated[
        str | None, Option(metavar="arm|x86", help="Paddle-Lite: the processor. Default: arm.")
    ] = None,
    optimize_out_type: Annotated[
        str | None, Option(metavar="naive_buffer|protobuf", help="Paddle-Lite: the kind of file.")
    ] = None,
    task: Annotated[
        str | None, Option(metavar="NAME", help="What predict does, such as embed or classify. Default: the source's.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="PATH", help="A tokenizer's folder, its tokenizer.json, or hf:ORG/NAME.")
    ] = None,
    entry: flags.Entries = None,
    dynamic: flags.Dynamic = None,
    static: Annotated[Names, Option(metavar="NAME[:AXIS]", help='Fix an axis, an input, or "all".')] = None,
    state: Annotated[Names, Option(metavar="[ENTRY:]OUTPUT=INPUT", help="Streaming: feed this output back.")] = None,
    chunk_seconds: Annotated[float | None, Option(metavar="S", help="Streaming: the length of one chunk.")] = None,
    sample_rate: flags.SampleRate = None,
    text_column: flags.TextColumn = None,
    label_column: flags.LabelColumn = None,
    exact: Annotated[bool, Option("--exact", help="Rule lossy candidates out.")] = False,
    rtol: Annotated[float | None, Option(help="Exact gate: relative tolerance. Default: 1e-3.")] = None,
    atol: Annotated[
        float | None, Option(help="Exact gate: absolute tolerance. Default: 1e-4 of the largest value.")
    ] = None,
    min_snr: Annotated[float | None, Option(metavar="DB", help="Lossy gate: least SNR. Default: 20.")] = None,
    min_agreement: Annotated[
        float | None, Option(help="Lossy gate: least share of decisions kept. Default: 0.99.")
    ] = None,
    max_drop: Annotated[
        float | None, Option(help="Judge by the task metric instead: its largest relative drop.")
    ] = None,
    max_kl: Annotated[
        float | None, Option(help="Generation: largest KL divergence. Default: 0.005; for int4, 0.15.")
    ] = None,
    scores: Annotated[Names, Option(metavar="OUTPUT", help="This output holds class scores.")] = None,
    allow_untaken_branches: Annotated[
        bool, Option("--allow-untaken-branches", help="Accept a traced artifact that lacks a branch no probe took.")
    ] = False,
    embed_samples: Annotated[bool, Option("--embed-samples", help="Put real samples in the golden vectors.")] = False,
    embed_holdout: Annotated[
        bool, Option("--embed-holdout", help="Store your samples in the bundle, so that tune can run the whole gate.")
    ] = False,
    target: flags.Target = None,
    python: flags.Python = None,
    force: Annotated[bool, Option("--force", help="Replace an existing bundle.")] = False,
    verbose: flags.Verbose = False,
    as_json: flags.Json = False,
) -> None:
    """Only a signature: the flags of both commands."""


def _with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    shared = list(inspect.signature(_shared).parameters.values())
    own = list(inspect.signature(command).parameters.values())[:-1]
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*shared[:3], *own, *shared[3:])]
    wrapped = functools.wraps(command)(lambda **values: command(**values))
    vars(wrapped)["__signature__"] = inspect.Signature(parameters)
    wrapped.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapped


@_with_shared_flags
def optimize(
    to: Annotated[Names, Option(metavar="FORMAT[,FORMAT]", help="Try only these formats.")] = None,
    objective: Annotated[
        str | None, Option(metavar="latency|throughput|size", help="What to be best at. Default: latency.")
    ] = None,
    like: Annotated[
        str | None, Option(metavar="BUNDLE", help="Build new weights as this bundle was built, with no search.")
    ] = None,
    thorough: Annotated[bool, Option("--thorough", help="Also try what is not expected to gain 5%.")] = False,
    **shared: Any,
) -> None:
    """Search, and keep the fastest artifact that passes the gate.

    Other flags go to the model file's functions: a parameter `checkpoint` is --checkpoint.
    """
    _build(to, (objective or "").lower(), like=like, thorough=thorough, **shared)


@_with_shared_flags
def export(
    to: Annotated[list[str], Option(metavar="FORMAT[,FORMAT]", help=f"Any of {_FORMATS}.")],
    with_kernels: Annotated[bool, Option("--with-kernels", help="Write ONNX with modelport's kernels.")] = False,
    **shared: Any,
) -> None:
    """Write exactly the formats asked for, each verified.

    The first is the default artifact. Other flags go to the model file's functions.
    """
    _build(to, None, with_kernels=with_kernels, **shared)


def _build(
    to: Names, objective: Any, context: Context, source: str, output: str, samples: Any, as_json: bool, **given: Any
) -> None:
    from rich.console import Console

    from modelport.build.api import build
    from modelport.build.report.terminal import print_report

    options: Any = {name: value for name, value in given.items() if value is not None}
    failure = None
    try:
        with progress() as show:
            report = build(source, samples, output, to, objective, options | {"progress": show}, context.args)
    except VerificationError as error:
        if error.report is None:
            raise
        report, failure = error.report, error
    if as_json:
        print(report.to_json())
    else:
        print_report(report, Console())
    if failure:
        lines = str(failure).splitlines()
        print_error("\n".join(line for line in lines if not line.startswith("  Also tried")))
        raise Exit(failure.exit_status)
