"""How long `optimize --like` takes on new weights, beside a first search of those weights.

python benchmarks/retraining.py DATA [--before CHECKOUT] [--models NAME ...]

Retraining is imitated: every weight moves by a random share of its tensor's spread.
"""

import argparse
from pathlib import Path

import onnx
import searches
import subjects
from family_cases import contest
from searches import against, print_row, print_table_head, run_command

from modelport.runtime.system.cpu import this_cpu

SHARE, MOVE = 0.4, 0.03
TEXT_VISION_AND_STREAM = ("distilbert", "resnet-50", "lstm-chunk")


def moved(array, random):
    return (array + MOVE * array.std() * random.standard_normal(array.shape)).astype(array.dtype)


def retrain(search, target):
    """Of a network, its ONNX file."""
    import numpy as np
    import torch

    from modelport.build.encoders.processor import load_processor

    random = np.random.default_rng(0)
    if search.name in searches.NETWORKS:
        model = onnx.load(search.folder / "plain.onnx")
        for tensor in (each for each in model.graph.initializer if len(each.dims) > 1):
            tensor.raw_data = moved(onnx.numpy_helper.to_array(tensor), random).tobytes()
        onnx.save(model, target)
        return
    subject = subjects.ALL[search.name]
    model = subjects.load_eager(subject)
    for weight in (each for each in model.parameters() if each.ndim > 1):
        weight.data = torch.from_numpy(moved(weight.data.numpy(), random))
    model.save_pretrained(target)
    load_processor(subject.hub).save_pretrained(target)


def row(search, before):
    folder, flags = search.folder, search.flags
    source = folder / ("retrained.onnx" if search.name in searches.NETWORKS else "retrained")
    contest.apart(retrain, search, source)
    if not (folder / "now").exists():
        run_command("optimize", search.source, flags, folder / "now")
    first = run_command("optimize", source, flags, folder / "first")
    like = run_command("optimize", source, [*flags, "--like", folder / "now"], folder / "like")
    seconds, speed = like["wall_seconds"], searches.speed_over(search, folder / "like", folder / "first")
    cells = [search.name, like["like"]["outcome"], like["chosen"], f"{seconds:.0f}", f"{first['wall_seconds']:.0f}"]
    cells += [against(seconds / first["wall_seconds"], SHARE), f"{speed:.2f}"]
    if before:
        earlier = run_command("optimize", source, flags, folder / "first-before", before.resolve())["wall_seconds"]
        cells += [f"{earlier:.0f}", against(seconds / earlier, SHARE)]
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=searches.KNOWN, default=TEXT_VISION_AND_STREAM, metavar="NAME")
    parser.add_argument("--work", type=Path, default=Path("out/searches"), help="search_time.py's bundles are reused")
    parser.add_argument("--before", type=Path, help="a checkout of another release, to time its search too")
    arguments = parser.parse_args()
    print(f"On {this_cpu()}, with an empty cache.")
    header = ["model", "outcome", "artifact", "--like, s", "a search, s", "share", "speed over its winner"]
    print_table_head(header + ["a search before, s", "share"] * bool(arguments.before))
    for name in arguments.models:
        print_row(row(searches.open_search(name, arguments.data.resolve(), arguments.work.resolve()), arguments.before))


if __name__ == "__main__":
    main()
