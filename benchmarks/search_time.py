"""How long a first search takes beside another release's, and a verified `export` beside Optimum's.

python benchmarks/search_time.py DATA [--before CHECKOUT] [--models NAME ...] [--only optimize|export]

The checkout's kernels have to be built, with its native/build.py. The networks need what families.py needs.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path
from statistics import geometric_mean

import peers
import searches
import subjects
from searches import against, print_row, print_table_head, run_command

from modelport.runtime.system.cpu import this_cpu

SEARCH_SHARE, OVER_OPTIMUM = 0.5, 2.0
PHASES = ("loading", "probing", "hold-out", "building", "timing", "verifying", "writing")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with sst2/dev.tsv, images/ and speech/")
    parser.add_argument("--models", nargs="+", choices=searches.KNOWN, default=searches.USUAL, metavar="NAME")
    parser.add_argument("--work", type=Path, default=Path("out/searches"), help="bundles and reports are kept here")
    parser.add_argument("--before", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("--only", choices=["optimize", "export"])
    parser.add_argument("--reuse", action="store_true", help="go on with a run that was stopped")
    return parser.parse_args()


def phases(report):
    return [f"{report['phases'].get(name, 0):.0f}" for name in PHASES]


def probes(report):
    return sum(entry["probes"] for entry in report["entries"])


def compare(search, arguments, is_ours_first):
    """Each release searches in turn, and then their winners are timed side by side. None if one has no artifact."""
    record = search.folder / "comparison.json"
    if arguments.reuse and record.exists():
        return json.loads(record.read_text())
    releases = {"now": None} | ({"before": arguments.before.resolve()} if arguments.before else {})
    found = {
        name: run_command("optimize", search.source, search.flags, search.folder / name, releases[name])
        for name in list(releases)[:: 1 if is_ours_first else -1]
    }
    if not all(found.values()):
        return None
    if arguments.before:
        found["speed"] = searches.speed_over(
            search, search.folder / "now", search.folder / "before", releases["before"]
        )
    record.write_text(json.dumps(found))
    return found


def print_searches(arguments):
    compared = ["before, s", "share", "probes before", "winner before", "speed over it"] if arguments.before else []
    print_table_head(["model", "winner", "s", *PHASES, "probes", *compared])
    results = {}
    for number, name in enumerate(arguments.models):
        search = searches.open_search(name, arguments.data.resolve(), arguments.work.resolve())
        if not (found := search and compare(search, arguments, number % 2 == 0)):
            print_row([name, "not run, or without an artifact"])
            continue
        now, label = found["now"], name + " (set aside)" * search.is_set_aside
        row = [label, now["chosen"], f"{now['wall_seconds']:.0f}", *phases(now), probes(now)]
        if before := found.get("before"):
            results[search] = now["wall_seconds"] / before["wall_seconds"], found["speed"]
            row += [f"{before['wall_seconds']:.0f}", f"{results[search][0]:.2f}", probes(before), before["chosen"]]
            row.append(f"{found['speed']:.2f}")
        print_row(row)
    for label, kinds in {"Set aside": [True], "The others": [False], "All": [True, False]}.items():
        if pairs := [pair for search, pair in results.items() if search.is_set_aside in kinds]:
            share, speed = map(geometric_mean, zip(*pairs, strict=True))
            print(f"\n{label}: {against(share, SEARCH_SHARE)} of the time, for winners at {speed:.2f}× the speed.")


def export_with_optimum(subject, folder, python):
    """Its command at its defaults, which compares one input. None if it fails."""
    task = subject.task + "-with-past" * bool(subject.entry)
    flags = ["--model", subject.hub, "--task", task, "--library-name", "transformers", folder / "optimum-export"]
    started = time.monotonic()
    with (folder / "optimum-export.log").open("w") as log:
        done = subprocess.run([Path(python).with_name("optimum-cli"), "export", "onnx", *flags], stdout=log, stderr=log)
    return None if done.returncode else time.monotonic() - started


def print_exports(arguments):
    """Of the whole model, with no samples."""
    script, packages = peers.PEERS["Optimum ONNX"]
    python = peers.environment(arguments.work.resolve() / "environments" / script[:-3], packages)
    print_table_head(["model", "export, s", *PHASES, "probes", "Optimum's export, s", "over that"])
    for subject in (each for name, each in subjects.ALL.items() if name in arguments.models and each.hub):
        (folder := arguments.work.resolve() / subject.name).mkdir(parents=True, exist_ok=True)
        report = run_command("export", f"hf:{subject.hub}", ["--to", "onnx"], folder / "export")
        theirs = export_with_optimum(subject, folder, python)
        if not (report and theirs):
            print_row([subject.hub, "an export failed"])
            continue
        seconds = report["wall_seconds"]
        ratio = against(seconds / theirs, OVER_OPTIMUM)
        print_row([subject.hub, f"{seconds:.0f}", *phases(report), probes(report), f"{theirs:.0f}", ratio])


if __name__ == "__main__":
    arguments = parse_arguments()
    print(f"On {this_cpu()}, with an empty cache. Phases are in seconds.")
    if arguments.only != "export":
        print_searches(arguments)
    if arguments.only != "optimize":
        print_exports(arguments)
