"""`modelport verify`."""

from typer import Exit

from modelport.cli import flags
from modelport.cli.output import print_error, print_json, say
from modelport.core.errors import InputError, VerificationError


def verify(
    bundle: flags.Bundle,
    artifact: flags.ArtifactName = None,
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Compare the checksums, then replay the golden vectors on this machine."""
    from modelport.bundle.load import open_checked
    from modelport.bundle.manifest import check_files
    from modelport.bundle.open import open_bundle
    from modelport.core.cpu import this_cpu

    opened = open_bundle(bundle)
    check_files(opened.folder, opened.manifest)
    results: list[dict[str, str | None]] = []
    for record in [opened.artifact(artifact)] if artifact else opened.manifest.artifacts:
        status, reason = record.status, None if record.golden else "it has no golden vectors"
        try:
            open_checked(opened, record, threads, with_golden=True)
        except VerificationError as error:
            status, reason = "rejected", str(error)
        except InputError as error:  # Its runtime is not installed.
            status, reason = "not-run", str(error)
        results.append({"name": record.name, "status": status if record.golden else "not-run", "reason": reason})
    default = opened.artifact(artifact)
    problems = [
        f"{each['name']}: {each['reason']}"
        for each in results
        if each["status"] == "rejected"
        or (each["status"] == "not-run" and each["name"] == default.name and default.golden)
    ]
    if as_json:
        print_json({"ok": not problems, "cpu": str(this_cpu()), "artifacts": results})
    else:
        say(f"{len(opened.manifest.files)} files match their checksums. On {this_cpu()}:")
        for each in results:
            say(f"  {each['name']}: {each['status']}, {each['reason'] or 'reproduces its golden vectors'}")
    if problems:
        print_error("\n".join(problems))
        raise Exit(1)
