"""`modelport tune`."""

from typing import Annotated

from typer import Exit, Option

from modelport.cli import flags
from modelport.cli.output import print_json, print_table, progress
from modelport.runtime.cli.flags import BundlePath, Threads
from modelport.runtime.cli.output import print_error, say, warn


def tune(
    bundle: BundlePath,
    threads: Threads = None,
    samples: flags.Samples = None,
    sample_rate: flags.SampleRate = None,
    text_column: flags.TextColumn = None,
    budget: Annotated[float, Option(metavar="SECONDS", min=0.1, help="Time to spend measuring.")] = 8.0,
    as_json: flags.Json = False,
) -> None:
    """On the serving machine: check and time the bundle's artifacts, and make the best one its default.

    A bundle that was built with --embed-holdout is held to the whole gate. --samples are only timed.
    """
    import dataclasses

    from modelport.build.core.request import SampleFiles
    from modelport.build.report.wording import ABSENT, number
    from modelport.build.tune import tune as tool
    from modelport.runtime.bundle.open import open_bundle
    from modelport.runtime.system.cpu import default_threads

    files = SampleFiles(samples, sample_rate, tuple(text_column or ())) if samples else None
    with progress() as show:
        tuning = tool.tune(open_bundle(bundle), threads or default_threads(), budget, files, show)
    if as_json:
        print_json(dataclasses.asdict(tuning))
    else:
        checks = "the whole gate" if tuning.whole_gate else "its golden vectors"
        say(f"On {tuning.cpu}, each artifact was held to {checks}, and timed on {tuning.timed_on}:")
        rows = [["", "status", "threads", "latency", "calls/s", ""]]
        for each in tuning.artifacts:
            figures = [ABSENT] * 3
            if each.latency_ms and each.throughput:
                figures = [str(each.threads), f"{number(each.latency_ms)} ms", number(each.throughput)]
            rows.append([f"{'*' if each.name == tuning.chosen else ' '} {each.name}", each.status, *figures])
            rows[-1].append((each.reason or "").partition("\n")[0])
        print_table(rows, right=(2, 3, 4))
        for warning in tuning.warnings:
            warn(warning)
        if tuning.chosen:
            change = "stays" if tuning.chosen == tuning.previous else f"was {tuning.previous}, and is now"
            say(f"The default {change} {tuning.chosen}.")
    if tuning.chosen is None:
        print_error("No artifact of the bundle passes here, so it was left as it is. Build it again on this machine.")
        raise Exit(1)
