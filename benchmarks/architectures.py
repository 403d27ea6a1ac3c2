"""Export a tiny random model of each of transformers' architectures by its folder, and check it at other sizes.

    python benchmarks/architectures.py [--count N] [--only KIND ...] [--optimum] [--work DIR]

Results are kept under the work folder, so a run that was cut short goes on where it stopped.
"""

import argparse
import json
import multiprocessing
import multiprocessing.connection
import os
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import peers
import tiny_architectures
import torch
import transformers

import modelport
from modelport.runtime.core.errors import first_line
from modelport.runtime.core.tensors import Case, write_case

SECONDS = 600
TOLERANCE = 1e-3  # Of the largest value of the answer.
RIGHT, WRONG, REFUSED, NO_MODEL = "right", "wrong", "refused", "no model"


def as_arrays(inputs):
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def is_same(got, wanted):
    return got.shape == wanted.shape and np.abs(got - wanted).max() <= TOLERANCE * np.abs(wanted).max()


def judge(loaded, model, checks):
    for inputs in checks:
        wanted = tiny_architectures.answer(model, inputs)
        if wanted.dtype.kind == "i":
            got = loaded.generate(**as_arrays(inputs), max_new_tokens=6, do_sample=False, num_beams=1)
        else:
            outputs = loaded(**as_arrays(inputs))
            got = outputs.get("logits", next(iter(outputs.values())))
        if not is_same(got, wanted):
            return WRONG, f"at {[list(each.shape) for each in inputs.values()]}"
    return RIGHT, ""


def try_one(kind, folder):
    try:
        model, samples, checks = tiny_architectures.build(kind)
        model.save_pretrained(folder / "model")
    except Exception as error:
        return NO_MODEL, first_line(error)
    for number, inputs in enumerate(checks):
        case = Case(as_arrays(inputs), {"answer": tiny_architectures.answer(model, inputs)})
        write_case(folder / f"check-{number}.npz", case)

    class Unsendable(dict):
        """Such samples keep the export in this process, which saves a worker importing transformers each time."""

    try:
        modelport.export(
            folder / "model", [Unsendable(each) for each in samples], folder / "bundle", threads=1, budget=1
        )
        return judge(modelport.load(folder / "bundle"), model, checks)
    except modelport.ModelportError as error:
        return REFUSED, str(error)


def work_on(kind, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.environ["MODELPORT_CACHE_DIR"] = str(folder / "cache")
    started = time.monotonic()
    outcome, reason = try_one(kind, folder)
    record(folder, outcome, reason, time.monotonic() - started)
    shutil.rmtree(folder / "cache", ignore_errors=True)


def record(folder, outcome, reason, seconds):
    (folder / "ours.json").write_text(json.dumps({"outcome": outcome, "reason": reason, "seconds": seconds}))
    print(f"{folder.name}: {outcome} in {seconds:.0f} s. {reason[:1500]}", file=sys.stderr, flush=True)


def results(work, name="ours.json"):
    return {path.parent.name: json.loads(path.read_text()) for path in work.glob(f"*/{name}")}


def run_ours(kinds, count, work, jobs):
    """The first `count` of these that have a tiny model, each in a fork of this process."""
    running, kinds = {}, list(kinds)
    earlier = results(work)
    pending = [kind for kind in kinds if kind not in earlier]
    while pending or running:
        done = sum(each["outcome"] != NO_MODEL for kind, each in results(work).items() if kind in kinds)
        if pending and len(running) < jobs and done + len(running) < count:
            kind = pending.pop(0)
            child = multiprocessing.get_context("fork").Process(target=work_on, args=(kind, work / kind))
            child.start()
            running[kind] = child, time.monotonic()
            continue
        if not running:
            break
        multiprocessing.connection.wait([child.sentinel for child, _ in running.values()], 5)
        for kind, (child, started) in list(running.items()):
            if child.is_alive() and time.monotonic() - started < SECONDS:
                continue
            child.kill()
            del running[kind]
            if kind not in results(work):
                record(work / kind, REFUSED, "It crashed, or ran out of time.", time.monotonic() - started)
    found = results(work)
    return {kind: found[kind] for kind in kinds if kind in found and found[kind]["outcome"] != NO_MODEL}


def run_optimum(kinds, work):
    tasks = {kind: tiny_architectures.listed()[kind][1] for kind in kinds}
    python = peers.environment(work.parent / "environments" / "optimum_onnx", peers.PEERS["Optimum ONNX"][1])
    script = Path(__file__).parent / "contenders" / "optimum_architectures.py"
    subprocess.run([python, script, work, json.dumps(tasks)], check=True)
    return results(work, "optimum.json")


def show(ours, theirs):
    for name, found in (("modelport", ours), ("Optimum", theirs)):
        outcomes = [found[kind]["outcome"] for kind in ours if kind in found]
        if outcomes:
            print(f"{name}: " + ", ".join(f"{outcomes.count(each)} {each}" for each in sorted(set(outcomes))))
    print("\n| architecture | task | modelport | Optimum |\n|---|---|---|---|")
    for kind in sorted(ours):
        task = tiny_architectures.listed()[kind][1]
        print(f"| {kind} | {task} | {ours[kind]['outcome']} | {theirs.get(kind, {}).get('outcome', 'not run')} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=160)
    parser.add_argument("--only", nargs="+", help="these architectures, afresh")
    parser.add_argument("--optimum", action="store_true", help="also with Optimum, in an environment of its own")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"))
    arguments = parser.parse_args()
    work = arguments.work.resolve() / "architectures"
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for module in ("modelport.build.api", "modelport.backends.huggingface.source", "transformers.modeling_utils"):
        __import__(module)  # Once, for all the forks.
    for kind in arguments.only or ():
        (work / kind / "ours.json").unlink(missing_ok=True)
    ours = run_ours(arguments.only or tiny_architectures.listed(), arguments.count, work, arguments.jobs)
    show(ours, run_optimum(ours, work) if arguments.optimum else {})


if __name__ == "__main__":
    main()
