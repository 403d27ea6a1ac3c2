"""Measure the gate itself: how many harmful artifacts it verifies, and how many sound ones it refuses.

python benchmarks/gate.py [--seed N] [--models N] [--jobs N]

Each seeded model is exported once. Faults are then planted in its artifact, and the gate is called on each, in one
process. Harm is judged apart from the gate, on fresh inputs.
"""

import argparse
import contextlib
import copy
import functools
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from gate_cases import code, faults, harm, models
from gate_cases.harm import BORDERLINE, HARMFUL, SOUND

from modelport.build.candidates.steps import Steps
from modelport.build.core.request import Request, SourceRef
from modelport.build.search.routes import find_routes
from modelport.build.sources.live import Live
from modelport.build.verify.sequence import Trial
from modelport.build.workers import artifact_tasks
from modelport.build.workers.run import open_run
from modelport.build.workloads.choose import open_workload
from modelport.runtime.core.errors import ModelportError
from modelport.runtime.engines.runner import Artifact, open_runner
from modelport.runtime.rpc.worker import InProcess

FAMILIES = ("exact", "lossy", "code", "exact", "lossy", "code", "exact")
EXACT_FAULTS, EXACT_ROUNDINGS, LOSSY_CHANGES = 22, 10, 28


@dataclass(frozen=True)
class Outcome:
    model: int
    family: str
    what: str
    harm: str
    status: str
    reason: str = ""

    def __str__(self):
        return f"model {self.model}, {self.family}: {self.what} is {self.harm}, and {self.status}. {self.reason}"

    @property
    def is_miss(self):
        return (self.harm, self.status == "verified") in ((HARMFUL, True), (SOUND, False))


class Subject:
    """A source with its reference, and its plainest export."""

    def __init__(self, run, live, lossy):
        self.workload = open_workload(run, live, lossy)
        (self.reference,), signature = run.reference.entries, run.reference.entries[0].signature
        route = find_routes(self.reference.framework, "onnx", self.reference.code, run.request)[0]
        self.export = Steps(self.workload).follow(route, None, "forward")
        runner = open_runner(Artifact("onnxruntime", {"forward": self.export.path}), "forward", signature, 1)
        self.right = lambda inputs: dict(zip(signature.output_names, runner(inputs), strict=True))
        if lossy:
            run.run_holdout()

    def verdict(self, artifact, lossy=False):
        artifact_tasks.hold("forward", lambda inputs: list(artifact(inputs).values()), self.reference.signature)
        trial = Trial("forward", InProcess(), "int8" if lossy else "fp32", export=self.export.built)
        return self.workload.check_entry(trial)

    def takes(self, verdict, inputs):
        """`load` refuses what lies outside an artifact's domain, so no harm can come of that."""
        return verdict.domain.holds(inputs, self.reference.signature)


@contextlib.contextmanager
def subject_of(model, samples, folder, lossy=False, as_onnx=False):
    location = None
    if as_onnx:
        names, location = list(samples[0]), str(folder / "source.onnx")
        axes = {name: {0: "batch"} for name in names}
        for name, array in samples[0].items() if model.inputs not in ("table", "accounts") else ():
            axes[name][array.ndim - 1 if model.inputs == "image" else 1] = "length"
        example = tuple(map(torch.from_numpy, samples[0].values()))
        outputs = [head.name for head in model.heads]
        axes |= {name: dict(enumerate("abc"[: a.ndim])) for name, a in models.answer(model, samples[0]).items()}
        torch.onnx.export(
            model, example, location, input_names=names, output_names=outputs, dynamic_axes=axes, dynamo=False
        )
        if len(onnx.load(location).graph.input) < len(names):  # The exporter drops a mask that no head reads.
            location = None
    model.closure = lambda: None  # It cannot be pickled, so the model stays in this process.
    with open_run(SourceRef(location), Request(search=False, threads=1), lambda _: None) as run:
        yield Subject(run, Live(None if location else model, samples), lossy)


def changed(artifact, head, change):
    def call(inputs):
        outputs = artifact(inputs)
        with np.errstate(all="ignore"):
            return outputs | {head.name: change(inputs, outputs[head.name].copy())}

    return call


def rounded_otherwise(model, random, number, like):
    """The model in double precision, or with its weights moved by a unit in their last place."""
    twin = copy.deepcopy(model)
    if number % 3 == 0:
        twin.double()
    for weight in twin.parameters() if number else ():
        weight.data *= 1 + 2.0**-23 * torch.from_numpy(random.integers(-1, 2, weight.shape)).to(weight.dtype)

    def call(inputs):
        if model.inputs == "tokens":  # An ONNX source counts a negative id from the end of its table.
            inputs = {"x": np.where(inputs["x"] < 0, inputs["x"] + models.VOCABULARY, inputs["x"])}
        return {name: a.astype(like[name].dtype) for name, a in models.answer(twin, inputs).items()}

    return call


def exact_outcomes(random, folder):
    model = models.draw_model(random, has_ties=True)
    draw = functools.partial(models.draw_inputs, random, model.inputs)
    lengths = 4 + random.permutation(8)  # Samples of one length would fix that axis.
    samples = [draw(1 + number % 2, int(lengths[number % 8])) for number in range(random.choice((2, 3, 12)))]
    ordinary = [draw(rows, length) for rows, length in ((8, 7), (8, 7), (1, 5), (40, 9))]
    others = [draw(2, 1), draw(2, 90), draw(1, 600), draw(8, 6, 50.0), draw(2, 6, 0.0), draw(8, 6, largest=10**10)]
    groups = [ordinary, *([each] for each in others)]
    expected = [[models.answer(model, inputs) for inputs in group] for group in groups]
    with subject_of(model, samples, folder, as_onnx=random.random() < 0.25) as subject:
        artifacts = [("as exported", subject.right)]
        for number in range(EXACT_ROUNDINGS):
            artifacts.append(("other rounding", rounded_otherwise(model, random, number, expected[0][0])))
        for _ in range(EXACT_FAULTS):
            head = model.heads[random.integers(len(model.heads))]
            what, change = faults.exact_fault(random, head, [each[head.name] for each in expected[0]])
            artifacts.append((f"{what}, in {head.kind}", changed(subject.right, head, change)))

        def harm_of(artifact, takes=lambda inputs: True):
            found = []
            for group, wanted in zip(groups, expected, strict=True):
                got = [artifact(inputs) for inputs in group] if all(map(takes, group)) else wanted
                for head in model.heads:
                    sides = ([each[head.name] for each in side] for side in (wanted, got, expected[0]))
                    found.append(harm.exact_harm(head, *sides))
            return harm.worst(found)

        for number, (what, artifact) in enumerate(artifacts):
            # A fault that these inputs do not reach is a fault all the same, and says nothing about false alarms.
            if (judged := harm_of(artifact)) == SOUND and number > EXACT_ROUNDINGS:
                continue
            verdict = subject.verdict(artifact)
            status = verdict.status
            if status == "verified" and judged == HARMFUL:
                is_kept_out = harm_of(artifact, functools.partial(subject.takes, verdict)) != HARMFUL
                status = "kept from those inputs" if is_kept_out else status
            yield what, judged, status, verdict.reason


def lossy_outcomes(random, folder):
    model = models.draw_model(random, has_ties=False)
    while model.inputs == "accounts":  # Its table has too few rows to judge by.
        model = models.draw_model(random, has_ties=False)
    draw = functools.partial(models.draw_inputs, random, model.inputs)
    samples = [draw(4, int(random.integers(4, 12))) for _ in range(random.choice((100, 160)))]
    fresh = [draw(500, int(length)) for length in random.integers(4, 12, 16)]
    expected = [models.answer(model, inputs) for inputs in fresh]
    with subject_of(model, samples, folder, lossy=True) as subject:
        right = [subject.right(inputs) for inputs in fresh]
        for _ in range(LOSSY_CHANGES):
            head = model.heads[random.integers(len(model.heads))]
            wanted = [each[head.name] for each in expected]
            what, change = faults.lossy_change(random, head, wanted[:2])
            with np.errstate(all="ignore"):
                got = [change(inputs, each[head.name].copy()) for inputs, each in zip(fresh, right, strict=True)]
            verdict = subject.verdict(changed(subject.right, head, change), lossy=True)
            yield f"{what}, in {head.kind}", harm.lossy_harm(head, wanted, got), verdict.status, verdict.reason


def code_outcomes(random, folder):
    for _ in range(3):
        what, model, marker = code.draw_code_model(random, folder)
        samples = [{"x": random.standard_normal((rows, 6)).astype(np.float32)} for rows in (1, 3, 2)]
        inputs = code.with_markers(random, marker)
        with subject_of(model, samples, folder) as subject:
            verdict, got = subject.verdict(subject.right), subject.right(inputs)["y"]
        error = np.abs(got - models.answer(model, inputs)["y"]).max()
        yield what, harm.graded(error, 1e-4, 1e-2), verdict.status, verdict.reason


def outcomes_of(seed, number):
    family = FAMILIES[number % len(FAMILIES)]
    draw = {"exact": exact_outcomes, "lossy": lossy_outcomes, "code": code_outcomes}[family]
    found = []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            for what, judged, status, reason in draw(np.random.default_rng([seed, number]), Path(folder)):
                found.append(Outcome(number, family, what, judged, status, (reason or "").partition("\n")[0]))
        except ModelportError as error:
            found.append(Outcome(number, family, "the model itself", SOUND, "refused", str(error).partition("\n")[0]))
    return found


def print_table(outcomes):
    print("\n| Gate | Harmful | Verified | Sound | Refused | Borderline | Verified |\n" + "|---" * 7 + "|")
    for family in (*dict.fromkeys(FAMILIES), "all"):
        counts = Counter((o.harm, o.status == "verified") for o in outcomes if family in (o.family, "all"))
        cells = [
            figure
            for judged, shown in ((HARMFUL, True), (SOUND, False), (BORDERLINE, True))
            for figure in (counts[judged, True] + counts[judged, False], counts[judged, shown])
        ]
        print(f"| {family} | {' | '.join(map(str, cells))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", type=int, default=140, help="how many to draw")
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the models to run, in place of all")
    parser.add_argument("--jobs", type=int, default=1, help="models at a time")
    arguments, outcomes = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"MODELPORT_CACHE_DIR": cache, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
            numbers = arguments.only or range(arguments.models)
            for found in pool.map(functools.partial(outcomes_of, arguments.seed), numbers):
                outcomes += found
                for each in (each for each in found if each.is_miss):
                    print(each, flush=True)
    print_table(outcomes)
    sound = [each for each in outcomes if each.harm == SOUND]
    has_hole = any(each.is_miss for each in outcomes if each.harm == HARMFUL)
    return int(has_hole or sum(each.is_miss for each in sound) > 0.01 * len(sound))


if __name__ == "__main__":
    sys.exit(main())
