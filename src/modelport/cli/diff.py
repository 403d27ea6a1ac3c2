"""`modelport diff`."""

from typing import Any

from typer import Context, Exit

from modelport.cli import flags
from modelport.cli.output import print_json, progress
from modelport.runtime.cli.flags import ArtifactName, BundlePath, Threads
from modelport.runtime.cli.output import say


def diff(
    context: Context,
    source: flags.Source,
    bundle: BundlePath,
    samples: flags.Samples = None,
    artifact: ArtifactName = None,
    entry: flags.Entries = None,
    sample_rate: flags.SampleRate = None,
    text_column: flags.TextColumn = None,
    label_column: flags.LabelColumn = None,
    dynamic: flags.Dynamic = None,
    threads: Threads = None,
    python: flags.Python = None,
    verbose: flags.Verbose = False,
    as_json: flags.Json = False,
) -> None:
    """Compare a bundle with its source, and name the first module that diverges."""
    import dataclasses

    from modelport.build.api import make_ref, make_request
    from modelport.build.examine.diff import diff
    from modelport.runtime.bundle.open import open_bundle
    from modelport.runtime.generation.rules import generates

    opened = open_bundle(bundle)
    built = opened.manifest.entries
    whole = list(built) == ["forward"] or generates(built, opened.manifest.constants)
    entries = entry or ([] if whole else list(built))
    chosen = [name for name in entries or built if name in built]
    state = [f"{name}:{output}={target}" for name in chosen for output, target in built[name].state.items()]
    rate = sample_rate or opened.manifest.constants.get("sample_rate")
    options: Any = {"entry": entries, "sample_rate": rate, "text_column": text_column}
    options |= {
        "label_column": label_column,
        "dynamic": dynamic,
        "state": state,
        "chunk_seconds": opened.manifest.constants.get("chunk_seconds"),
        "threads": threads,
        "python": python,
        "verbose": verbose,
    }
    request = dataclasses.replace(make_request(None, "latency", options), gate=opened.manifest.gate)
    with progress() as show:
        results = diff(make_ref(source, samples, options, context.args), opened, artifact, request, show)
    if as_json:
        print_json([dataclasses.asdict(result) for result in results])
    for each in () if as_json else results:
        verdict = f"agrees with the source on {each.inputs} inputs" if each.agrees else "differs from the source"
        say(f"{each.artifact}, {each.entry}: {verdict}{': ' + each.detail if each.detail else '.'}")
    if not all(each.agrees for each in results):
        raise Exit(1)
