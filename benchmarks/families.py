"""Speech and vision networks of eleven kinds, each against the fastest rival that passes the lossy gate.

python benchmarks/families.py DATA [--only NAME ...] [--work DIR] [--reuse]

It needs timm, rapidocr-onnxruntime, silero-vad, deepfilternet and WeNet's code for their networks; and tract, ncnn with
pnnx, and ai-edge-litert with onnx2tf for those rivals. What is missing is reported as not run.
"""

import argparse
import json
import sys
import warnings
from pathlib import Path
from statistics import geometric_mean

import modelport  # noqa: F401, isort: skip - switches telemetry off
import limit
from family_cases import contest, prepare
from family_cases.catalogue import NETWORKS
from family_cases.contest import OURS
from family_cases.rivals import ORT_FP32, TRACT

from modelport.runtime.system.cpu import this_cpu

MEAN, EACH_KIND, EACH_NETWORK, BUSY = 1.5, 1.2, 0.95, 0.85
OWN_TARGETS = {"piper": (ORT_FP32, 1.8), "wenet-chunk": (ORT_FP32, 3.0), "deepfilternet-frame": (TRACT, 2.0)}


def run(network, arguments):
    folder = arguments.work / network.name
    folder.mkdir(parents=True, exist_ok=True)
    stages = {
        "facts.json": (prepare.prepare, network, arguments.data, folder),
        "search.json": (contest.search, network, arguments.data, folder, arguments.to),
        "result.json": (contest.race, network, folder, arguments.threads),
    }
    for file in () if arguments.reuse else ("search.json", "result.json"):
        (folder / file).unlink(missing_ok=True)
    for file, stage in stages.items():
        if not (folder / file).exists() and not contest.apart(*stage):
            print(f"{network.name}: not run", file=sys.stderr)
            return None
    return json.loads((folder / "result.json").read_text())


def fastest(result, threads, passing):
    """The fastest rival that passes the gate, or that does not, and our speed over its."""
    times = result["ms"][str(threads)]
    rivals = [name for name in times if name != OURS and passing != bool(result["verdicts"][name]["problem"])]
    name = min(rivals, key=times.get, default=None)
    return name, name and times[name] / times[OURS]


def speed_of(result, threads):
    """Over the best rival. A winner that misses the gate here has to beat the rivals that miss it too."""
    ratios = [fastest(result, threads, True)[1]]
    ratios += [fastest(result, threads, False)[1]] * bool(result["verdicts"][OURS]["problem"])
    return min(filter(None, ratios))


def against(figure, target):
    return f"{figure:.2f}" + (f" (**under {target:g}**)" if figure < target else "")


def print_rows(results, threads):
    print(f"\n## At {threads} thread(s)\n")
    print("| Network | Given as | Winner | dB | ms | Of the limit | Over the best rival | Over the fastest rejected |")
    print("|---" * 8 + "|")
    for network, result in results.items():
        ms, own = result["ms"][str(threads)][OURS], result["verdicts"][OURS]
        (best, ratio), (rejected, over_rejected) = fastest(result, threads, True), fastest(result, threads, False)
        cells = [
            network.name + " (set aside)" * network.is_set_aside,
            f"{'module' if result['is_module'] else 'ONNX'}, {'dynamic' if result['is_dynamic'] else 'fixed'}",
            result["chosen"],
            f"{own['snr_db']:.0f}" + " (**misses the gate**)" * bool(own["problem"]),
            f"{ms:.3g}",
            f"{result['least_ms'][str(threads)] / ms:.0%}",
            f"{against(ratio, EACH_NETWORK)}, {best}",
            f"{over_rejected:.2f}, {rejected} at {result['verdicts'][rejected]['snr_db']:.0f} dB" if rejected else "",
        ]
        print(f"| {' | '.join(cells)} |")


def print_means(results, threads):
    ratios = {network: speed_of(result, threads) for network, result in results.items()}
    groups = {("Set aside" if each.is_set_aside else "The others", MEAN): None for each in ratios}
    groups |= {(each.kind, EACH_KIND): None for each in ratios}
    print()
    for label, target in groups:
        own = [each for each in ratios if label in (each.kind, "Set aside" if each.is_set_aside else "The others")]
        print(f"- {label}: {against(geometric_mean(map(ratios.get, own)), target)}")
    for network, result in results.items():
        rival, target = OWN_TARGETS.get(network.name, (None, 0))
        if rival in (times := result["ms"][str(threads)]):
            print(f"- {network.name} over {rival}: {against(times[rival] / times[OURS], target)}")


def print_rest(results):
    print(
        "\n| Network | Search, s | Busy at 16 threads, by count | At 64 | Rivals that do not run |\n" + "|---" * 5 + "|"
    )
    for network, result in results.items():
        busy = [against(share, BUSY) if share else "" for share in result["busy"].values()]
        absent = ", ".join(name for name, verdict in result["verdicts"].items() if verdict["snr_db"] is None)
        print(f"| {network.name} | {result['seconds']:.0f} | {' | '.join(busy)} | {absent} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=[each.name for each in NETWORKS], metavar="NAME")
    parser.add_argument("--work", type=Path, default=Path("out/families"))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--to", nargs="+", help="search only these formats, which is quicker and can only do worse")
    parser.add_argument("--reuse", action="store_true", help="go on with a run that was stopped")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    rates = [limit.int8_rate(threads) / 1e9 for threads in arguments.threads]
    print(
        f"{this_cpu()}, whose limit is {rates[0]:.0f} G int8 multiply-adds a second at {arguments.threads[0]} thread(s)"
    )
    chosen = [each for each in NETWORKS if each.name in (arguments.only or [each.name])]
    results = {network: result for network in chosen if (result := run(network, arguments))}
    for threads in arguments.threads:
        print_rows(results, threads)
        print_means(results, threads)
    print_rest(results)


if __name__ == "__main__":
    main()
