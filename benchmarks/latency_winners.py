"""Predict the latency of real winners, from their bundles and from their plain exports, and then measure them.

python benchmarks/latency_winners.py PROFILE [--work DIR]

The bundles are those that search_time.py has left for the networks. The measurement shares no code with calibration:
it calls `modelport.load` and a plain session, on the network's own inputs.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from rounds import best_ms
from searches import print_row, print_table_head

import modelport
from modelport.runtime.core.tensors import read_case

ROUNDS = 3


def measure(folder, predictor):
    """Pairs of predicted and measured milliseconds, each the median of a few rounds that begin with `rescale`."""
    inputs = read_case(min((folder / "judging").iterdir())).inputs
    shapes = {name: array.shape for name, array in inputs.items()}
    bundle, plain = modelport.load(folder / "now"), onnxruntime.InferenceSession(folder / "plain.onnx")
    graphs = {
        "the plain export": predictor.load(folder / "plain.onnx", shapes=shapes, precision="fp32"),
        "the winner, from its bundle": predictor.load(folder / "now", shapes=shapes),
        "the winner, from the source": predictor.load(folder / "plain.onnx", shapes=shapes),
    }
    rounds = {name: [] for name in graphs}
    for _ in range(ROUNDS):
        predictor.rescale()
        ms = best_ms({"plain": lambda: plain.run(None, inputs), "winner": lambda: bundle(**inputs)}, 1, 0.3)
        for name, graph in graphs.items():
            rounds[name].append((predictor.predict(graph).latency_ms, ms["winner" if "winner" in name else "plain"]))
    return bundle.artifact, {name: np.median(pairs, 0) for name, pairs in rounds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("profile")
    parser.add_argument("--work", type=Path, default=Path("out/searches"))
    arguments = parser.parse_args()
    predictor, results = modelport.LatencyPredictor(arguments.profile), []
    print_table_head(["network", "winner", "plain: predicted, measured", "from its bundle", "from the source"])
    for folder in sorted(each.parent for each in arguments.work.glob("*/now") if each.with_name("plain.onnx").exists()):
        try:
            artifact, found = measure(folder, predictor)
        except modelport.InputError as error:
            print_row([folder.name, f"not predicted: {error}"])
            continue
        results.append(found)
        print_row([folder.name, artifact, *(f"{ours:.3g}, {real:.3g}" for ours, real in found.values())])
    print_table_head(["prediction", "within 10%", "median error", "rank correlation"])
    for name in results[0]:
        predicted, measured = np.array([each[name] for each in results]).T
        errors, ranks = np.abs(predicted / measured - 1), (each.argsort().argsort() for each in (predicted, measured))
        correlation = np.corrcoef(*ranks)[0, 1]
        print_row([name, f"{np.mean(errors <= 0.1):.0%}", f"{np.median(errors):.1%}", f"{correlation:.3f}"])


if __name__ == "__main__":
    main()
