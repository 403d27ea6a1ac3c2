"""`modelport verify`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from modelport.cli import flags
from modelport.cli.output import print_json, progress
from modelport.runtime.cli.flags import ArtifactName, BundlePath, Threads
from modelport.runtime.cli.output import print_error, say
from modelport.runtime.core.errors import InputError, VerificationError

_COMPARED_SAMPLES = 64


def verify(
    bundle: BundlePath,
    artifact: ArtifactName = None,
    threads: Threads = None,
    target: flags.Target = None,
    against: Annotated[
        Path | None, Option(metavar="OLD", help="Also fail on another signature or other outputs, or on a slowdown.")
    ] = None,
    samples: flags.Samples = None,
    sample_rate: flags.SampleRate = None,
    text_column: flags.TextColumn = None,
    max_slowdown: Annotated[float, Option(metavar="SHARE", min=0, help="With --against: what is let pass.")] = 0.1,
    budget: Annotated[float, Option(metavar="SECONDS", min=0.1, help="With --against: time to measure for.")] = 3.0,
    as_json: flags.Json = False,
) -> None:
    """Compare the checksums, then replay the golden vectors on this machine, or on a --target."""
    import dataclasses

    from modelport.build.targets.platforms import emulator_for, find_platform
    from modelport.build.targets.replay import replay_on
    from modelport.runtime.bundle.manifest import check_files
    from modelport.runtime.bundle.open import open_bundle
    from modelport.runtime.model.load import open_checked
    from modelport.runtime.system.cpu import this_cpu

    if samples and not against:
        raise InputError(
            "--samples is for comparing with --against OLD. To compare with the source, use modelport diff."
        )
    if target and against:
        raise InputError("--against times both bundles, which --target cannot do. Drop one of them.")
    platform = find_platform(target) if target else None
    if platform and emulator_for(platform.name).is_this_machine():
        platform = None
    cpu = emulator_for(platform.name).find() if platform else this_cpu()
    opened, old = open_bundle(bundle), open_bundle(against) if against else None
    check_files(opened.folder, opened.manifest)
    results: list[dict[str, str | None]] = []
    for record in [opened.artifact(artifact)] if artifact else opened.manifest.artifacts:
        status, reason = record.status, None if record.golden else "it has no golden vectors"
        try:
            if platform:
                replay_on(platform, opened, record, threads)
            else:
                open_checked(opened, record, threads, with_golden=True)
        except VerificationError as error:
            status, reason = "rejected", str(error)
        except InputError as error:  # Its runtime is not there.
            status, reason = "not-run", str(error)
        results.append({"name": record.name, "status": status if record.golden else "not-run", "reason": reason})
    default = opened.artifact(artifact)
    problems = [
        f"{each['name']}: {each['reason']}"
        for each in results
        if each["status"] == "rejected"
        or (each["status"] == "not-run" and each["name"] == default.name and default.golden)
    ]
    changes = None
    if old and not problems:
        from modelport.build.core.request import SampleFiles
        from modelport.build.examine.inputs import timing_inputs
        from modelport.build.examine.regression import Side, compare_bundles

        check_files(old.folder, old.manifest)
        real = {}
        if samples:
            real = timing_inputs(old, SampleFiles(samples, sample_rate, tuple(text_column or ())), _COMPARED_SAMPLES)
        sides = Side(str(bundle), opened, default), Side(str(against), old, old.artifact(artifact))
        with progress() as show:
            changes = compare_bundles(*sides, real, threads, budget, max_slowdown, show)
        problems += changes.problems
    if as_json:
        compared = {"against": changes and dataclasses.asdict(changes)} if old else {}
        print_json({"ok": not problems, "cpu": str(cpu), "artifacts": results} | compared)
    else:
        say(f"{len(opened.manifest.files)} files match their checksums. On {cpu}:")
        for each in results:
            say(f"  {each['name']}: {each['status']}, {each['reason'] or 'reproduces its golden vectors'}")
        if changes and not changes.problems:
            say(
                f"Against {against}: the same signature, the same outputs on {changes.inputs} inputs, "
                f"and {changes.slowdown:.2f}× its time."
            )
    if problems:
        print_error("\n".join(problems))
        raise Exit(1)
