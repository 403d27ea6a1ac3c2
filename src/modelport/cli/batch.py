"""`modelport batch`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from modelport.cli import flags
from modelport.cli.output import print_table, progress
from modelport.runtime.cli.output import print_error, say, warn
from modelport.runtime.core.errors import InputError


def batch(
    jobs: Annotated[Path, Argument(metavar="JOBS.yaml", help="Lists the jobs, each with a source and an output.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="For the summary. Default: JOBS-summary, beside JOBS."),
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help='Run on this Ray cluster. "local" starts one.')] = None,
    force: Annotated[bool, Option("--force", help="Run every job again, and replace any bundle.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Export or optimize many models, and write one summary. A rerun does only what is missing."""
    import contextlib

    from modelport.batch import job, run, summary
    from modelport.batch.cluster import connected
    from modelport.batch.jobs import read_jobs
    from modelport.batch.on_ray import Scheduler
    from modelport.build.report import wording
    from modelport.build.system.staging import check_file_destination

    listed, folder = read_jobs(jobs), (output or jobs.with_name(f"{jobs.stem}-summary")).absolute()
    for name in summary.NAMES:
        check_file_destination(folder / name)
    if inside := next(
        (each for each in listed if folder.resolve().is_relative_to(each.path(each.output).resolve())), None
    ):
        raise InputError(f"The summary would be inside the bundle {inside.output}. Choose another folder with -o.")
    results = [job.pending(each) for each in listed]
    with progress() as show, contextlib.nullcontext() if ray is None else connected(ray) as cluster:
        works = run.triage(listed, force, results)
        try:
            if cluster:
                Scheduler(cluster, results, show).run(works)
            else:
                run.run_here(works, results, show)
        finally:
            summary.write_summary(folder, jobs.name, results)
    if as_json:
        print(summary.as_json(results))
    else:
        rows = [["job", "status", "artifact", "latency", "speed-up"]]
        for each in results:
            latency = f"{wording.number(each.latency_ms)} ms" if each.latency_ms else wording.ABSENT
            status = f"{each.verdict or each.status}{', reused' * each.reused}"
            rows.append([each.name, status, each.chosen or wording.ABSENT, latency, wording.speedup(each.speedup)])
        print_table(rows, right=(3, 4))
        say(f"\n{summary.headline(results)}. The summary is in {folder}.")
    for each in results:
        for warning in () if each.reused else each.warnings:
            warn(f"{each.name}: {warning}")
        if each.error:
            print_error(f"{each.name}: {each.error}")
    if any(each.status != "done" for each in results):
        raise Exit(1)
