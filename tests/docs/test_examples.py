"""Each page's commands and Python blocks, run in order in a small project, with shorter budgets."""

import contextlib
import importlib.util
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from modelport.build.targets.platforms import folder_of
from modelport.runtime.system.gpu import this_gpu
from tests import warm
from tests.backends.paddle.running import has_lite
from tests.docs.pages import PAGES, commands, examples
from tests.docs.projects import prepare
from tests.driving import MODELPORT, ROOT
from tests.tiers import slow

BUDGETS = {
    "modelport optimize": 1,
    "modelport tune": 0.2,
    "modelport latency calibrate": 2,
    "modelport latency evaluate": 0.1,
}
NEVER_RUN = {
    r"pip install|-m venv": "it would change the environment",
    r"^make |\.ci/run|-m pytest|native/build\.py": "it would build or test this checkout",
    r"benchmarks/": "a benchmark takes minutes, and real models",
    r"modelport env ": "it would download an environment",
    r"^tritonserver": "it needs NVIDIA's build of the server",
}


def reason_to_skip(example):
    if example.file or example.language == "python":
        return None
    if example.language != "sh":
        return f"nothing here runs {example.language or 'a block without a language'}"
    for pattern, reason in NEVER_RUN.items():
        if re.search(pattern, example.text):
            return reason
    if re.search("--to paddle-lite|opt_model", example.text) and not has_lite():
        return "run `modelport env paddle-lite` first"
    if "out/cuda" in example.text and not this_gpu().name:
        return "it needs an NVIDIA GPU"
    for target in ("arm64", "web"):
        if f"out/{target[:3]}" in example.text and not folder_of(target).exists():
            return f"run `modelport env {target}` first"
    return None


def expected_refusal(line):
    if "--to trt" in line and not this_gpu().name:
        return "needs"
    for recipe, module in (("wenet", "wenet"), ("deepfilternet", "df")):
        if f"recipe {recipe}" in line and not importlib.util.find_spec(module):
            return recipe
    return None


class Reader:
    """Follows a page with one terminal and one Python session."""

    def __init__(self, programs, cleanup):
        shim = programs / "modelport"
        shim.write_text(f'#!/bin/sh\nexec {shlex.join(MODELPORT)} "$@"\n')
        shim.chmod(0o755)
        self.variables = os.environ | {"PATH": f"{programs}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self.cleanup, self.names, self.port = cleanup, {}, None

    def follow(self, example):
        text = example.text
        if example.file:
            Path(example.file).write_text(re.sub(r"budget: \d+", "budget: 1", text))
        elif example.language == "python":
            exec(text, self.names)
        elif text.startswith("cd "):
            os.chdir(text.removeprefix("cd "))
        elif text.endswith("&"):
            self.start_server(text.removesuffix("&"))
        else:
            self.run(text)

    def start_server(self, line):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        server = subprocess.Popen(["bash", "-c", f"exec {line} --port {self.port}"], env=self.variables)
        self.cleanup.enter_context(server)
        self.cleanup.callback(server.terminate)

    def run(self, line):
        script = line.replace("localhost:8000", f"localhost:{self.port}")
        script += "".join(f" --budget {seconds}" for start, seconds in BUDGETS.items() if line.startswith(start))
        # Paddle crashes beside other frameworks, and a Keras model has no use for a worker that holds torch.
        source = "plain" if re.search("paddle|keras", line) else "torch"
        variables = self.variables | {warm.SOURCE: source}
        done = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True)
        print(f"$ {line}\n{done.stdout}")
        refusal = expected_refusal(line)
        assert done.returncode == (2 if refusal else 0), f"{line}\n{done.stderr[-2000:]}"
        assert not refusal or re.search(f"(?m)^error: .*{refusal}", done.stderr, re.IGNORECASE), done.stderr


def cases():
    """A case for each page, and a skipped one for each example that is left out of it."""
    for page in PAGES:
        reasons = {example: reason_to_skip(example) for example in examples(page)}
        tier = [] if page.stem == "README" else [pytest.mark.slow]
        if not all(reasons.values()):
            yield pytest.param(page, id=page.stem, marks=tier)
        for example, reason in reasons.items():
            if reason:
                name = f"{page.stem}: {example.text.splitlines()[0]}"
                yield pytest.param(page, id=name, marks=[*tier, pytest.mark.skip(reason=f"{name}: {reason}")])


@pytest.mark.parametrize("page", list(cases()))
def test_the_examples_of_a_page_work_in_order(page, tmp_path, tmp_path_factory, monkeypatch):
    prepare(page, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.ExitStack() as cleanup:
        reader = Reader(tmp_path_factory.mktemp("bin"), cleanup)
        for example in examples(page):
            if not reason_to_skip(example):
                reader.follow(example)


BENCHMARKS = [line for page in PAGES for line in commands(page) if line.startswith("python benchmarks/")]


@pytest.mark.parametrize("line", [slow(line) for line in dict.fromkeys(BENCHMARKS)])
def test_a_benchmark_starts_and_has_the_flags_that_are_shown(line):
    _, script, *arguments = line.split()
    done = subprocess.run([sys.executable, script, "--help"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [flag for flag in arguments if flag.startswith("--") and flag not in done.stdout] == []
