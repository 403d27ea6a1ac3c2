"""The five real models against eager PyTorch, plain ONNX Runtime, OpenVINO and ONNX Runtime's dynamic int8.

python benchmarks/speed.py DATA [--models NAME ...]
"""

import argparse
import statistics
import sys
from pathlib import Path

import calls
import limit
import race
import subjects
from race import BEFORE, EAGER, OURS, PLAIN, WITHOUT_LIBRARY

from modelport.build.workers.artifact_tasks import time_operators
from modelport.runtime.system.cpu import default_threads, this_cpu

RIVALS = {
    "eager": [EAGER],
    "plain ORT": [PLAIN],
    "best stock": [EAGER, "stock"],
    "earlier winner": [BEFORE],
    "best peer": ["peers"],
    "fastest rejected peer": ["rejected peers"],
}


def parse_arguments(doc, models):
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with sst2/dev.tsv, images/ and speech/")
    parser.add_argument("--models", nargs="+", choices=subjects.ALL, default=[subject.name for subject in models])
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="rivals' files are kept here")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--reuse", action="store_true", help="time the last run's bundles, without searching again")
    parser.add_argument("--build-only", action="store_true", help="build the rivals' files, and stop")
    parser.add_argument("--search-only", action="store_true", help="also run modelport's search, and stop")
    parser.add_argument("--batches", action="store_true", help="call with 32 sentences or 16 images at a time")
    parser.add_argument("--before", type=Path, help="the work folder of another release, to time its winners too")
    return parser.parse_args()


def best(results, groups):
    finalists = [each for each in results.values() if each.is_finalist and race.group_of(each) in groups]
    return min(finalists, key=lambda result: result.latency_ms, default=None)


def chosen_in(report):
    return next(each for each in report["candidates"] if each["name"] == report["chosen"])


def print_profile(report, folder, call, threads):
    chosen = chosen_in(report)
    print(f"  {'; '.join(chosen['steps'])}")
    if chosen["format"] == "onnx":
        times = time_operators("onnx", folder / "bundle" / chosen["path"], call.path, threads, chosen["options"])
        print("  " + ", ".join(f"{name} {ms / sum(times.values()):.0%}" for name, ms in list(times.items())[:6]))


def own_variants(report, folder, arguments):
    variants, chosen = {}, chosen_in(report)
    if arguments.before:
        variants[BEFORE] = sys.executable, {"path": arguments.before.resolve() / folder.name / "bundle"}
    if chosen["options"].get("kernels") and not arguments.batches:
        variants[WITHOUT_LIBRARY] = sys.executable, {"path": folder / "bundle" / chosen["path"]}
    return variants


def run(arguments, peers=()):
    rows = []
    for name in arguments.models:
        subject, folder = subjects.ALL[name], arguments.work.resolve() / name
        if arguments.batches and subject.data not in calls.BATCH_SIZES:
            continue
        folder.mkdir(parents=True, exist_ok=True)
        samples = subjects.write_cases(subject, arguments.data.resolve(), folder)
        variants = race.build_tools(subject, (race.STOCK, *peers), folder)
        if arguments.build_only:
            continue
        report = race.build_ours(subject, samples, folder, arguments.threads, arguments.reuse)
        if not arguments.search_only:
            rows.append(compare(subject, report, variants | own_variants(report, folder, arguments), folder, arguments))
    if rows:
        summarise(rows, arguments.threads)


def compare(subject, report, variants, folder, arguments):
    """Prints every contender. Returns a row of the summary."""
    judged, timed = (calls.batched_calls if arguments.batches else calls.single_calls)(subject, folder)
    results = race.race(subject, variants, folder, arguments.threads, judged, timed)
    print(f"\n{subject.name}: {report['chosen']}, found in {report['wall_seconds']:.0f} s")
    print(f"  {race.check_other_sizes(subject, folder, judged[0].cases[0])}")
    for each in results.values():
        latency = "" if each.latency_ms is None else f"{each.latency_ms:.3g} ms"
        snr = "" if each.snr_db is None else f"{each.snr_db:.1f} dB"
        print(f"  {each.name:45}{latency:>12}{snr:>10}  {each.problem or ''}", flush=True)
    print_profile(report, folder, timed[0], arguments.threads)
    ours, share = results[OURS], limit.least_ms(subject, timed, arguments.threads) / results[OURS].latency_ms
    gate = f"{ours.snr_db:.1f} dB" + (f" (misses the gate: {ours.problem})" if ours.problem else "")
    rivals = {label: best(results, groups) for label, groups in RIVALS.items()}
    ratios = {label: (rival.latency_ms / ours.latency_ms, rival.name) for label, rival in rivals.items() if rival}
    return [subject.name, report["chosen"], f"{ours.latency_ms:.3g} ms", gate, f"{share:.0%}"], ratios


def summarise(rows, threads):
    labels = [label for label in RIVALS if any(label in ratios for _, ratios in rows)]
    print(f"\nmodelport's speed as a multiple of each rival's, on {this_cpu()}, {threads} threads.")
    print(f"The limit is {limit.int8_rate(threads) / 1e9:.0f} G multiply-adds a second.\n")
    print(f"| model | artifact | latency | SNR | of the limit | {' | '.join(labels)} |")
    print("|---" * (5 + len(labels)) + "|")
    for cells, ratios in rows:
        for label in labels:
            ratio, name = ratios.get(label, (None, None))
            cells.append("" if ratio is None else f"{ratio:.2f}" + f", {name}" * ("peer" in label))
        print(f"| {' | '.join(cells)} |")
    means = [statistics.geometric_mean(row[label][0] for _, row in rows if label in row) for label in labels]
    print(f"| geometric mean | | | | | {' | '.join(f'{mean:.2f}' for mean in means)} |")


if __name__ == "__main__":
    run(parse_arguments(__doc__, subjects.FIVE))
