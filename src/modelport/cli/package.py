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
    server: Annotated[str, Option("--for", metavar="folder|triton|web", help="What to write for.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The repository or folder to write.")],
    artifact: ArtifactName = None,
    entry: Annotated[list[str] | None, Option(metavar="NAME", help="Only this entry. Repeatable.")] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="Default: the source's name.")] = None,
    version: Annotated[int | None, Option(metavar="N", min=1, max=2**63 - 1, help="Default: the next one.")] = None,
    max_batch_size: Annotated[
        int | None, Option(metavar="N", min=0, max=2**31 - 1, help="The largest batch; 0 for no batching.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace a folder, or a config that does not fit.")] = False,
    kernels: Annotated[
        bool, Option("--kernels", help="Put the library of modelport's kernels beside the model, and use it.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Write a bundle as a folder that serves by itself, into a Triton model repository, or as a folder for the web."""
    from modelport.build.deploy import repository
    from modelport.runtime.bundle.open import open_bundle

    if (kind := server.lower()) not in ("folder", "triton", "web"):
        raise InputError(f'--for "{server}" is unknown. Use --for folder, --for triton or --for web.')
    for_triton = {
        "--name": name,
        "--version": version,
        "--max-batch-size": max_batch_size,
        "--kernels": kernels or None,
    }
    if kind != "triton" and (given := [flag for flag, value in for_triton.items() if value is not None]):
        raise InputError(f"{given[0]} is for Triton. Drop it.")
    if kind == "web":
        return _for_web(bundle, output, artifact, entry or [], force, as_json)
    if kind == "folder":
        if entry:
            raise InputError("A folder serves every entry. Drop --entry.")
        return _for_folder(bundle, output, artifact, force, as_json)
    order = repository.Order(artifact, entry or (), name, version, max_batch_size, force, kernels)
    models = repository.package(open_bundle(bundle), output.expanduser(), order)
    if as_json:
        print_json({"repository": str(output), "models": [dataclasses.asdict(model) for model in models]})
        return None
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
    return None


def _for_folder(bundle: Path, output: Path, artifact: str | None, force: bool, as_json: bool) -> None:
    from modelport.build.deploy.folder import package_folder
    from modelport.runtime.bundle.open import open_bundle

    folder = package_folder(open_bundle(bundle), output.expanduser(), artifact, force)
    if as_json:
        print_json({"folder": str(output)} | dataclasses.asdict(folder))
        return
    say(f"{output} serves {', with the fallback '.join(folder.artifacts)}. In it, run:")
    say("  pip install --no-deps -r requirements.txt\n  python -m modelport serve bundle")
    for note in folder.notes:
        say(note)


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
