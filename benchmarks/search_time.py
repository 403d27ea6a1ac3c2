"""How long `optimize` and a verified `export` take with an empty cache, beside Optimum's export of the same model.

python benchmarks/search_time.py DATA [--models NAME ...] [--before WORK]
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import peers
import race
import subjects

from modelport.runtime.core.tensors import count_elements, read_case
from modelport.runtime.system.cpu import default_threads, this_cpu

SEARCH_SECONDS = {"distilbert": 75, "minilm": 75, "e5-small": 75}
OTHER_SEARCH_SECONDS = 120
EXPORT_SECONDS = {"distilbert": 20, "whisper-encoder": 45}
PHASES = ("loading", "probing", "hold-out", "building", "timing", "verifying", "writing")


def parse_arguments():
    usual = [subject.name for subject in (*subjects.FIVE, subjects.SPECTROGRAM)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with sst2/dev.tsv, images/ and speech/")
    parser.add_argument("--models", nargs="+", choices=subjects.ALL, default=usual)
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="bundles and reports are kept here")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--before", type=Path, help="the work folder of another release, to time its winners too")
    parser.add_argument("--only", choices=["optimize", "export"])
    return parser.parse_args()


def timed(command, **options):
    started = time.monotonic()
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, **options)
    return done, time.monotonic() - started


def export_with_modelport(subject, folder, threads):
    """The whole model, with no samples. Returns the report and the wall time."""
    source = f"hf:{subject.hub}" if subject.hub else subjects.EXAMPLE
    flags = ["--to", "onnx", "-o", folder / "export", "--threads", str(threads), "--force", "--json"]
    env = os.environ | {"MODELPORT_CACHE_DIR": str(folder / "export-cache")}
    try:
        done, seconds = timed([sys.executable, "-m", "modelport", "export", source, *flags], env=env, check=True)
    finally:
        shutil.rmtree(folder / "export-cache", ignore_errors=True)
    return json.loads(done.stdout), seconds


def export_with_optimum(subject, folder, python):
    """Its command at its defaults, which compares one input. None if it fails, or is not for such a model."""
    if not subject.hub:
        return None
    task = subject.task + "-with-past" * bool(subject.entry)
    flags = ["--model", subject.hub, "--task", task, "--library-name", "transformers", folder / "optimum-export"]
    with (folder / "optimum-export.log").open("w") as log:
        done, seconds = timed([Path(python).with_name("optimum-cli"), "export", "onnx", *flags], stderr=log)
    return None if done.returncode else seconds


def speed_over(bundle, other, folder, threads):
    """The median of the ratios of alternating rounds."""
    by_size = sorted((folder / "judging").iterdir(), key=lambda path: count_elements(read_case(path).inputs))
    cases = by_size[len(by_size) // 2 :][:2]
    with contextlib.ExitStack() as stack:
        servers = [race.Server(sys.executable, {"path": path}, threads) for path in (bundle, other)]
        for server in servers:
            stack.callback(server.close)
            server.ask(cases, seconds=0.5)
        rounds = [[server.ask(cases, seconds=0.2) for server in servers] for _ in range(race.FINAL_ROUNDS)]
    return statistics.median(theirs / ours for ours, theirs in rounds)


def against(seconds, target):
    return f"{seconds:.0f} s" + (f" ({'met' if seconds <= target else 'missed'}: {target})" if target else "")


def phases(report):
    return [f"{report['phases'].get(name, 0):.0f}" for name in PHASES]


def probes(report):
    return str(sum(entry["probes"] for entry in report["entries"]))


def search_row(subject, folder, arguments):
    samples = subjects.write_cases(subject, arguments.data.resolve(), folder)
    report = race.build_ours(subject, samples, folder, arguments.threads, reuse=False)
    wall = against(report["wall_seconds"], SEARCH_SECONDS.get(subject.name, OTHER_SEARCH_SECONDS))
    row = [subject.name, report["chosen"], wall, *phases(report), probes(report)]
    if arguments.before:
        before = arguments.before.resolve() / subject.name
        ratio = speed_over(folder / "bundle", before / "bundle", folder, arguments.threads)
        row += [probes(json.loads((before / "report.json").read_text())), f"{ratio:.2f}"]
    return row


def export_row(subject, folder, arguments):
    script, packages = peers.PEERS["Optimum ONNX"]
    python = peers.environment(arguments.work.resolve() / "environments" / script[:-3], packages)
    report, seconds = export_with_modelport(subject, folder, arguments.threads)
    theirs = export_with_optimum(subject, folder, python)
    wall = against(seconds, EXPORT_SECONDS.get(subject.name, 0))
    return [subject.hub or subject.name, wall, *phases(report), probes(report), f"{theirs:.0f} s" if theirs else "none"]


def print_table(header, make_row, arguments):
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for name in arguments.models:
        folder = arguments.work.resolve() / name
        folder.mkdir(parents=True, exist_ok=True)
        print(f"| {' | '.join(make_row(subjects.ALL[name], folder, arguments))} |", flush=True)


if __name__ == "__main__":
    arguments = parse_arguments()
    print(f"On {this_cpu()}, {arguments.threads} threads. Phases are in seconds.")
    if arguments.only != "export":
        compared = ["probes before", "speed over the winner before"] if arguments.before else []
        print_table(["model", "artifact", "optimize", *PHASES, "probes", *compared], search_row, arguments)
    if arguments.only != "optimize":
        print_table(["model", "export", *PHASES, "probes", "Optimum's export"], export_row, arguments)
