"""The five real models against eager PyTorch, plain ONNX Runtime, OpenVINO and ONNX Runtime's dynamic int8.

python benchmarks/speed.py DATA [--models NAME ...]
"""

import argparse
import statistics
from pathlib import Path

import race
import subjects
from race import EAGER, OURS, PLAIN

from modelport.core.cpu import default_threads, this_cpu
from modelport.search.artifact_tasks import time_operators


def parse_arguments(doc, models):
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with sst2/dev.tsv, images/ and speech/")
    parser.add_argument("--models", nargs="+", choices=subjects.ALL, default=[subject.name for subject in models])
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="rivals' files are kept here")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--reuse", action="store_true", help="time the last run's bundles, without searching again")
    parser.add_argument("--build-only", action="store_true", help="build the rivals' files, and stop")
    parser.add_argument("--search-only", action="store_true", help="also run modelport's search, and stop")
    return parser.parse_args()


def best(results, names):
    passing = [results[name] for name in names if results[name].is_finalist and not results[name].problem]
    return min(passing, key=lambda result: result.latency_ms, default=None)


def print_profile(report, folder, threads):
    chosen = next(each for each in report["candidates"] if each["name"] == report["chosen"])
    print(f"  {'; '.join(chosen['steps'])}")
    if chosen["format"] == "onnx":
        case = min((folder / "judging").iterdir())
        times = time_operators("onnx", folder / "bundle" / chosen["path"], case, threads, {})
        print("  " + ", ".join(f"{name} {ms / sum(times.values()):.0%}" for name, ms in list(times.items())[:5]))


def run(arguments, peers=()):
    rows = []
    for name in arguments.models:
        subject, folder = subjects.ALL[name], arguments.work.resolve() / name
        folder.mkdir(parents=True, exist_ok=True)
        samples = subjects.write_cases(subject, arguments.data.resolve(), folder)
        variants = race.build_tools(subject, (race.STOCK, *peers), folder)
        if arguments.build_only:
            continue
        report = race.build_ours(subject, samples, folder, arguments.threads, arguments.reuse)
        if arguments.search_only:
            continue
        results = race.race(subject, variants, folder, arguments.threads)
        print(f"\n{name}: {report['chosen']}, found in {report['wall_seconds']:.0f} s")
        print(f"  {race.check_other_sizes(subject, folder, min((folder / 'judging').iterdir()))}")
        for each in results.values():
            latency = "" if each.latency_ms is None else f"{each.latency_ms:.3g} ms"
            snr = "" if each.snr_db is None else f"{each.snr_db:.1f} dB"
            print(f"  {each.name:45}{latency:>12}{snr:>10}  {each.problem or ''}", flush=True)
        print_profile(report, folder, arguments.threads)
        rivals = {
            "eager": results[EAGER],
            "plain ORT": results[PLAIN],
            "best stock": best(results, [EAGER, *(n for n in results if n.startswith("stock") and n != PLAIN)]),
        }
        if peers:
            rivals["best peer"] = best(results, [n for n in variants if not n.startswith("stock")])
        ratios = {label: rival.latency_ms / results[OURS].latency_ms for label, rival in rivals.items()}
        rows.append((name, report, results[OURS], ratios, list(rivals.values())[-1].name))
    if rows:
        summarise(rows, arguments.threads)


def summarise(rows, threads):
    labels = list(rows[0][3])
    print(f"\nmodelport's speed as a multiple of each rival's, on {this_cpu()}, {threads} threads:\n")
    print(f"| model | artifact | latency | SNR | {' | '.join(labels)} | which is |")
    print("|---" * (5 + len(labels)) + "|")
    for name, report, ours, ratios, last in rows:
        gate = f"{ours.snr_db:.1f} dB" + (f" (misses the gate: {ours.problem})" if ours.problem else "")
        cells = [report["chosen"], f"{ours.latency_ms:.3g} ms", gate]
        print(f"| {' | '.join([name, *cells, *(f'{ratio:.2f}' for ratio in ratios.values()), last])} |")
    means = [statistics.geometric_mean(row[3][label] for row in rows) for label in labels]
    print(f"| geometric mean | | | | {' | '.join(f'{mean:.2f}' for mean in means)} | |")


if __name__ == "__main__":
    run(parse_arguments(__doc__, subjects.FIVE))
