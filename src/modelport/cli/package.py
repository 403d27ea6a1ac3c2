"""`modelport package`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Option

from modelport.build.core.table import Platform, records
from modelport.cli import flags
from modelport.cli.output import print_json
from modelport.runtime.cli.flags import ArtifactName, BundlePath
from modelport.runtime.cli.output import say
from modelport.runtime.core.errors import InputError
from modelport.runtime.engines.table import resolve


def package(
    bundle: BundlePath,
    server: Annotated[str, Option("--for", metavar="triton|web", help="What to write for.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The repository or folder to write.")],
    artifact: ArtifactName = None,
    entry: Annotated[list[str] | None, Option(metavar="NAME", help="Only this entry. Repeatable.")] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="Default: the source's name.")] = None,
    version: Annotated[int | None, Option(metavar="N", min=1, max=2**63 - 1, help="Default: the next one.")] = None,
    max_batch_size: Annotated[
        int | None, Option(metavar="N", min=0, max=2**31 - 1, help="The largest batch; 0 for no batching.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace a web folder, or a config that does not fit.")] = False,
    kernels: Annotated[
        bool, Option("--kernels", help="Put the library of modelport's kernels beside the model, and use it.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Write a bundle into a Triton model repository, as a new model or a new version, or as a folder for the web."""
    from modelport.build.deploy import repository
    from modelport.runtime.bundle.open import open_bundle

    if server.lower() == "web":
        for_triton = {"--name": name, "--version": version, "--max-batch-size": max_batch_size}
        if given := [flag for flag, value in for_triton.items() if value is not None] + ["--kernels"] * kernels:
            raise InputError(f"{given[0]} is for Triton. Drop it.")
        _for_web(bundle, output, artifact, entry or [], force, as_json)
        return
    if server.lower() != "triton":
        raise InputError(f'--for "{server}" is unknown. Use --for triton, or --for web.')
    order = repository.Order(artifact, entry or (), name, version, max_batch_size, force, kernels)
    models = repository.package(open_bundle(bundle), output.expanduser(), order)
    if as_json:
        print_json({"repository": str(output), "models": [dataclasses.asdict(model) for model in models]})
        return
    for model in models:
        traits = [f"{model.backend} backend"]
        traits += [f"batches of up to {model.max_batch_size}"] if model.max_batch_size else []
        traits += ["state kept for each sequence"] if model.keeps_state else []
        say(f"{output / model.model / str(model.version)}: {model.artifact}, {', '.join(traits)}")
        for ours, theirs in (*model.inputs.items(), *model.outputs.items()):
            if ours != theirs:
                say(f'  "{ours}" is served as "{theirs}".')
        for note in model.notes:
            say(f"  {note}")


def _for_web(bundle: Path, output: Path, artifact: str | None, entries: list[str], force: bool, as_json: bool) -> None:
    from modelport.runtime.bundle.open import open_bundle

    package_for_web = resolve(records(Platform)["web"].package)
    folder = package_for_web(open_bundle(bundle), output.expanduser(), artifact, entries, force)
    if as_json:
        print_json({"folder": str(output)} | dataclasses.asdict(folder))
        return
    say(f"{output} opens in {' and '.join(folder.opens_in)}.")
    for model in folder.models:
        say(f"  {', '.join(model.files.values())}: {model.artifact}, {model.checked}")
    for note in folder.notes:
        say(f"  {note}")
