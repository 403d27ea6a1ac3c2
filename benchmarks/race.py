"""Build every contender for one model, hold each to the same gate, and time them interleaved."""

import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import subjects

import modelport
from modelport.build.reference.outputs.meanings import find_meanings
from modelport.build.reference.outputs.statistics import make_statistics
from modelport.build.verify.tally import Fidelity
from modelport.runtime.bundle.manifest import read_manifest
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Case, describe_shapes, read_case
from modelport.runtime.system.cpu import this_cpu

CONTENDERS = Path(__file__).parent / "contenders"
EAGER, OURS, PLAIN = "eager PyTorch", "modelport", "stock ONNX Runtime fp32"
BEFORE, WITHOUT_LIBRARY = "the earlier release's winner", "modelport's file in stock ONNX Runtime"
ROUNDS, FINAL_ROUNDS = 5, 15
SLOW_SECONDS = 0.3  # A baseline that takes longer is timed in three of the final rounds.
# As modelport reads these models. The sentence embedding, which not every peer gives, is the mean hidden state.
HINTS = {"logits": "classes", "pooler_output": "values"}


@dataclass
class Result:
    """`problem` is why it does not count: it failed, or it missed the gate."""

    name: str
    latency_ms: float | None = None
    snr_db: float | None = None
    problem: str | None = None
    is_finalist: bool = False


@dataclass(frozen=True)
class Tool:
    name: str
    script: str
    python: str = sys.executable


STOCK = Tool("stock", "stock.py")


def build_tools(subject, tools, folder):
    """Each variant's interpreter and what it says of itself. What is already in `folder` is not built again."""
    found = {}
    for tool in tools:
        out = folder / tool.name.lower().replace(" ", "-")
        if not (out / "variants.json").exists():
            print(f"{subject.name}: building with {tool.name}", file=sys.stderr)
            command = [tool.python, CONTENDERS / tool.script, json.dumps(dataclasses.asdict(subject)), folder, out]
            with (folder / f"{out.name}.log").open("w") as log:
                # Olive keeps its telemetry off only when it believes that it is in CI.
                subprocess.run(command, stdout=log, stderr=log, env=os.environ | {"CI": "true"}, check=True)
        variants = json.loads((out / "variants.json").read_text())
        found |= {f"{tool.name} {name}": (tool.python, variant) for name, variant in variants.items()}
    if this_cpu().has_bf16:  # Left to itself, as Optimum leaves it, OpenVINO computes in bf16 on such a CPU.
        for name, (python, variant) in list(found.items()):
            if not name.startswith("stock") and variant.get("path", "").endswith(".xml"):
                found[f"{name}, in bf16"] = python, variant | {"compute": "bf16"}
    return found


def build_ours(subject, samples, folder, threads, reuse):
    """The command as a user runs it, with an empty cache. Returns its report, with its wall time."""
    record = folder / "report.json"
    if not (reuse and record.exists()):
        source = f"hf:{subject.hub}" if subject.hub else subjects.EXAMPLE
        flags = [*(["--samples", samples] if samples else []), *(["--entry", subject.entry] if subject.entry else [])]
        command = [sys.executable, "-m", "modelport"]
        env = os.environ | {"MODELPORT_CACHE_DIR": str(folder / "cache")}
        started = time.monotonic()
        try:
            flags += ["-o", folder / "bundle", "--threads", str(threads), "--force", "--json"]
            done = subprocess.run([*command, "optimize", source, *flags], stdout=subprocess.PIPE, env=env, check=True)
            record.write_text(
                json.dumps(json.loads(done.stdout) | {"wall_seconds": time.monotonic() - started}, indent=2)
            )
        finally:
            subprocess.run([*command, "cache", "--clear"], env=env, stdout=subprocess.DEVNULL, check=True)
    return json.loads(record.read_text())


@functools.cache
def statistics_of(folder):
    """What the gate measures against, for every contender alike."""
    cases = sorted((folder / "judging").iterdir())
    return make_statistics(map(read_case, cases), find_meanings(map(read_case, cases), HINTS))


def check_other_sizes(subject, folder, case):
    """Each of the bundle's artifacts against eager PyTorch, at a batch of three and, if dynamic, a new length."""
    import torch

    manifest, eager, worst = read_manifest(folder / "bundle"), subjects.load_eager(subject), {}
    ((name, entry),) = manifest.entries.items()
    inputs = {}
    for spec in entry.signature.inputs:
        array = np.concatenate([read_case(case).inputs[spec.name]] * 3)
        longer = [array, array[:, 1 : 1 + array.shape[1] // 3]] if isinstance(spec.shape[1], str) else [array]
        inputs[spec.name] = np.concatenate(longer, 1)
    with torch.no_grad():
        expected = {k: v.numpy() for k, v in eager(**{k: torch.from_numpy(v) for k, v in inputs.items()}).items()}
    for artifact in manifest.artifacts:
        fidelity = Fidelity(Gate(), statistics_of(folder))
        fidelity.add(Case(inputs, expected), modelport.load(folder / "bundle", artifact.name).entry(name)(**inputs))
        worst[artifact.name] = fidelity.snr_db()
    return f"at {describe_shapes(inputs)}: " + ", ".join(f"{artifact} {snr:.1f} dB" for artifact, snr in worst.items())


class Server:
    def __init__(self, python, variant, threads):
        command = [python, CONTENDERS / "serve.py", str(variant["path"]), str(threads), variant.get("compute", "f32")]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )

    def ask(self, cases, **request):
        print(json.dumps({"cases": [str(path) for path in cases], **request}), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.kill()
        self.process.wait()


def judge(server, calls, folder):
    """The lossy gate, on the outputs that the contender has. Returns the SNR and any shortfall."""
    server.ask([call.path for call in calls], save=str(folder / "outputs.npz"))
    fidelity = Fidelity(Gate(), statistics_of(folder))
    with np.load(folder / "outputs.npz") as saved:
        for number, call in enumerate(calls):
            cases = [read_case(path) for path in call.cases]
            got = {name: saved[f"{number}/{name}"] for name in cases[0].outputs if f"{number}/{name}" in saved}
            if not got:
                raise ValueError("it has none of the source's outputs")
            for row, case in enumerate(cases):
                own = {name: array[row : row + 1, : case.outputs[name].shape[1]] for name, array in got.items()}
                fidelity.add(Case(case.inputs, {name: case.outputs[name] for name in got}), own)
    return fidelity.snr_db(), fidelity.shortfall()


def group_of(result):
    """The fastest of each group is quoted. Those that are in none are quoted whatever they do."""
    if result.name in (EAGER, OURS, PLAIN, BEFORE):
        return result.name
    if result.name == WITHOUT_LIBRARY:
        return None
    if result.name.startswith("stock"):
        return None if result.problem else "stock"
    return "rejected peers" if result.problem else "peers"


def race(subject, variants, folder, threads, calls, timed):
    targets = {
        EAGER: (sys.executable, {"path": json.dumps(dataclasses.asdict(subject))}),
        OURS: (sys.executable, {"path": folder / "bundle"}),
        **variants,
    }
    results, servers, rounds, paths = {}, {}, {}, [call.path for call in timed]

    def drop_the_slow(behind):
        """The later rounds are spent on those that the table quotes, and memory holds only so many."""
        for name in list(servers):
            group = group_of(results[name])
            fastest = min(min(times) for other, times in rounds.items() if group_of(results[other]) == group)
            if group is None or min(rounds[name]) > behind * fastest:
                servers.pop(name).close()

    with contextlib.ExitStack() as stack:
        for name, (python, variant) in targets.items():
            results[name] = result = Result(name, problem=variant.get("failed"))
            if result.problem:
                continue
            server = stack.enter_context(contextlib.closing(Server(python, variant, threads)))
            try:
                if name != EAGER:
                    # A float graph gives the same answers on all inputs or on none, so a few are enough.
                    result.snr_db, result.problem = judge(server, timed[:2], folder)
                    if 5 < result.snr_db < 70:
                        result.snr_db, result.problem = judge(server, calls, folder)
                rounds[name], servers[name] = [min(server.ask(paths, seconds=0) for _ in range(2))], server
            except (ValueError, BrokenPipeError):
                result.problem = "it does not run"
            drop_the_slow(1.6)
        for number in range(ROUNDS):
            for name in list(servers)[:: -1 if number % 2 else 1]:
                if group_of(results[name]) != name:
                    rounds[name].append(servers[name].ask(paths, seconds=0.1))
            drop_the_slow(1.3)
        # The luckiest of many like contenders would look fastest, so the best of each group starts afresh.
        drop_the_slow(1)
        final = {name: [] for name in servers}
        for number in range(FINAL_ROUNDS):
            for name in list(final)[:: -1 if number % 2 else 1]:
                if number < 3 or name not in (EAGER, PLAIN) or min(final[name]) < SLOW_SECONDS:
                    final[name].append(servers[name].ask(paths, seconds=0.1))
    for name, times in (rounds | final).items():
        results[name].latency_ms = 1000 * min(times)  # Other work on the machine only ever adds time.
        results[name].is_finalist = name in final
    return results
