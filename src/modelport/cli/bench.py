"""`modelport bench`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from modelport.cli import flags
from modelport.cli.output import print_json, print_table, progress
from modelport.runtime.cli.flags import ArtifactName, Threads
from modelport.runtime.cli.output import say


def bench(
    bundles: Annotated[list[Path], Argument(metavar="BUNDLE...", help="Bundles to time side by side.")],
    samples: flags.Samples = None,
    sample_rate: flags.SampleRate = None,
    text_column: flags.TextColumn = None,
    artifact: ArtifactName = None,
    threads: Threads = None,
    budget: Annotated[float, Option(metavar="SECONDS", min=0.1, help="Time to spend measuring.")] = 5.0,
    as_json: flags.Json = False,
) -> None:
    """Latency, throughput and memory of every artifact, side by side.

    Without --samples, the inputs are the bundle's golden ones, which are small.
    """
    import dataclasses

    from modelport.build.core.request import SampleFiles
    from modelport.build.examine.bench import Contender, benchmark
    from modelport.build.examine.inputs import timing_inputs
    from modelport.build.report.wording import number, size
    from modelport.runtime.bundle.open import open_bundle
    from modelport.runtime.system.cpu import this_cpu

    files = SampleFiles(samples, sample_rate, tuple(text_column or ())) if samples else None
    contenders = []
    for path in bundles:
        bundle = open_bundle(path)
        inputs = timing_inputs(bundle, files) if files else {}
        records = [bundle.artifact(artifact)] if artifact else bundle.manifest.artifacts
        contenders += [Contender(str(path), bundle, record, inputs) for record in records if record.status != "not-run"]
    with progress() as show:
        results = benchmark(contenders, threads, budget, show)
    if as_json:
        print_json({"cpu": str(this_cpu()), "results": [dataclasses.asdict(result) for result in results]})
        return
    say(f"On {this_cpu()}:")
    rows = [["bundle", "artifact", "threads", "latency", "calls/s", "memory", "inputs"]]
    for each in results:
        figures = f"{number(each.latency_ms)} ms", number(each.throughput), size(each.memory_bytes)
        rows.append([each.bundle, each.artifact, str(each.threads), *figures, each.inputs])
    print_table(rows, right=(2, 3, 4, 5))
