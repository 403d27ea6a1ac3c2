"""The searches that are timed: what the command is given for each model, and how to run it from any release."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import onnx
import race
import subjects
from family_cases import catalogue, contest, prepare

from modelport.runtime.core.tensors import count_elements, read_case
from modelport.runtime.system.cpu import default_threads

MODEL_FILE = Path(__file__).parent / "family_cases" / "model_file.py"
NETWORKS = {network.name: network for network in catalogue.NETWORKS}
USUAL = [*(subject.name for subject in subjects.FIVE), *NETWORKS]
KNOWN = [*subjects.ALL, *NETWORKS]


@dataclass(frozen=True)
class Search:
    """`folder` has the calls that bundles are timed on, in `judging`."""

    name: str
    folder: Path
    source: str
    flags: tuple[str, ...]

    @property
    def is_set_aside(self):
        """The search was never profiled on it."""
        if self.name == "ocr-detector":  # It is set aside for the kernels alone.
            return False
        return NETWORKS[self.name].is_set_aside if self.name in NETWORKS else subjects.ALL[self.name] in subjects.UNSEEN


def open_search(name, data, work):
    """None if a package that it needs is missing."""
    folder = work / name
    folder.mkdir(parents=True, exist_ok=True)
    if name in NETWORKS:
        is_ready = (folder / "facts.json").exists() or contest.apart(prepare.prepare, NETWORKS[name], data, folder)
        return _of_network(name, data, folder) if is_ready else None
    subject = subjects.ALL[name]
    contest.apart(subjects.write_cases, subject, data, folder)
    samples = (folder / "given.txt").read_text()
    flags = [*(["--samples", samples] if samples else []), *(["--entry", subject.entry] if subject.entry else [])]
    return Search(name, folder, f"hf:{subject.hub}" if subject.hub else str(subjects.EXAMPLE), tuple(flags))


def _of_network(name, data, folder):
    facts, flags = json.loads((folder / "facts.json").read_text()), ["--samples", str(folder / "samples")]
    for output, given in facts["state"].items():
        flags += ["--state", f"{output}={given}"]
    if not facts["is_module"]:
        return Search(name, folder, str(folder / "plain.onnx"), tuple(flags))
    first = onnx.load(folder / "plain.onnx").graph.input[0]
    flags += ["--network", name, "--data", str(data), "--static", "all"]
    for axis, size in enumerate(first.type.tensor_type.shape.dim):
        flags += ["--dynamic", f"{first.name}:{axis}"] * bool(size.dim_param)
    return Search(name, folder, str(MODEL_FILE), tuple(flags))


def environment_of(release):
    """`release` is a checkout whose kernels are built, or None for the installed modelport."""
    paths = [str(release / "src")] if release else []
    return os.environ | {"PYTHONPATH": os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])])}


def run_command(command, source, flags, output, release=None):
    """With an empty cache. Returns the report with its wall time, which is also saved, or None if it fails."""
    cache, record = output.with_name(f"{output.name}-cache"), output.with_suffix(".json")
    env = environment_of(release) | {"MODELPORT_CACHE_DIR": str(cache)}
    words = [sys.executable, "-m", "modelport", command, source, *flags, "-o", output, "--force", "--json"]
    started = time.monotonic()
    with output.with_suffix(".log").open("w") as log:
        done = subprocess.run(words, stdout=subprocess.PIPE, stderr=log, env=env)
    seconds = time.monotonic() - started
    shutil.rmtree(cache, ignore_errors=True)
    if done.returncode:
        return None
    record.write_text(json.dumps(json.loads(done.stdout) | {"wall_seconds": seconds}, indent=2))
    return json.loads(record.read_text())


def speed_over(search, bundle, other, release=None):
    """The median of the ratios of alternating rounds. The `other` bundle is loaded by the `release` that built it."""
    by_size = sorted((search.folder / "judging").iterdir(), key=lambda path: count_elements(read_case(path).inputs))
    cases = by_size[len(by_size) // 2 :][:2]
    with contextlib.ExitStack() as stack:
        servers = []
        for path, its_release in ((bundle, None), (other, release)):
            with mock.patch.dict(os.environ, environment_of(its_release)):
                servers.append(race.Server(sys.executable, {"path": path}, default_threads()))
            stack.callback(servers[-1].close)
            servers[-1].ask(cases, seconds=0.3)
        rounds = [[server.ask(cases, seconds=0.1) for server in servers] for _ in range(race.FINAL_ROUNDS)]
    return statistics.median(theirs / ours for ours, theirs in rounds)


def against(figure, most):
    return f"{figure:.2f}" + (f" (**over {most:g}**)" if figure > most else "")


def print_row(cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_table_head(header):
    print()
    print_row(header)
    print_row(["---"] * len(header))
