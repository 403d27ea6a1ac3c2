"""Every command in the docs' `sh` blocks, run as it is written in a small project, with a shorter budget."""

import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
import torch

import modelport
from modelport.build.targets.platforms import folder_of
from modelport.runtime.engines.paddle.lite_programs import lite_python
from modelport.runtime.system.gpu import this_gpu
from tests.backends.paddle.running import has_lite
from tests.driving import ROOT, write_model
from tests.latency.test_paddleslim import TEXT
from tests.recipes.test_speech_recipes import MODEL as WAVE_MODEL
from tests.recipes.test_speech_recipes import vocabulary
from tests.tiers import slow
from tests.tiny_onnx import convolutional, linear

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW_PAGES = {"batch", "CONTRIBUTING", "generation", "paddle", "recipes", "targets"}
MODEL = """
    def get_model(checkpoint: str = ""):
        model = nn.Linear(4, 4)
        if checkpoint:
            model.load_state_dict(torch.load(checkpoint))
        return model.eval()

    def get_samples(count: int = 2):
        return [torch.randn(2, 4) for _ in range(count)]
"""
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BUDGETS = {
    "modelport optimize": 1,
    "modelport tune": 0.2,
    "modelport latency calibrate": 2,
    "modelport latency evaluate": 0.1,
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").replace("&\n", "& ").splitlines()
    return [re.sub(r"\s+#.*", "", line) for line in lines if line.strip()]


def prepare(folder, page):
    """The files that the page's commands name."""
    for name in ("examples", "benchmarks", "tests", "native"):
        (folder / name).symlink_to(ROOT / name)
    (folder / ".venv").symlink_to(sys.prefix)
    for name in ("samples", "clips", "models"):
        (folder / name).mkdir()
    write_model(folder / "model.py", MODEL)
    torch.save(torch.nn.Linear(4, 4).state_dict(), folder / "best.pt")
    np.save(folder / "samples/x.npy", np.ones((2, 4), np.float32))
    for path in ("clip.wav", "clips/a.wav", "clips/b.wav"):
        soundfile.write(folder / path, np.random.default_rng(len(path)).normal(0, 0.1, 8000), 16000)
    linear(folder / "model.onnx")
    globals().get(f"for_{page.stem.replace('README', 'tasks')}", lambda *_: None)(folder, page)


def for_tasks(folder, _):
    """A folder of that name takes the place of the download."""
    import transformers

    from tests.runtime.tasks.tiny_models import bert

    return bert(folder / SENTIMENT, transformers.BertForSequenceClassification)


def for_http(folder, page):
    modelport.export(for_tasks(folder, page), None, folder / "out/moods", budget=1)


def for_batch(folder, page):
    (folder / "jobs.yaml").write_text(re.sub(r"budget: \d+", "budget: 1", blocks(page, "yaml")[0]))
    modelport.export(folder / "model.onnx", None, folder / "out/old", budget=1, threads=1)
    shutil.copytree(folder / "out/old", folder / "out/new")


def for_serving(folder, _):
    (folder / "models").rmdir()
    modelport.export(folder / "model.onnx", None, folder / "out/model", budget=1)


def for_latency(folder, _):
    onnx.save(convolutional(), folder / "model.onnx")
    onnx.save(convolutional(16), folder / "models/small.onnx")
    (folder / "table.txt").write_text(TEXT)


def for_tensorflow(folder, _):
    import keras

    keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]).save(folder / "model.keras")
    (folder / "estimator.py").write_text("import tensorflow as tf\nEstimator = tf.estimator.Estimator\n")


def for_generation(folder, _):
    """Folders of those names take the place of the downloads."""
    from tests.backends.huggingface.families import save_chat_model, save_whisper

    save_chat_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    save_whisper(folder / "openai/whisper-tiny")
    soundfile.write(folder / "talk.mp3", np.random.default_rng(0).normal(0, 0.1, 220500), 44100)


def for_recipes(folder, _):
    write_model(folder / "my_models.py", WAVE_MODEL.replace("class Wave", "class WaveClassifier"))
    vocabulary(folder / "vocabulary")
    write_model(
        folder / "model.py", 'def get_model():\n    return nn.Linear(4, 4), {"inputs": ["x"], "outputs": ["y"]}'
    )
    loader = "import numpy\ndef get_dataloader_fn():\n    return lambda: [([0], {'x': numpy.ones((2, 4), 'f')}, {})]"
    (folder / "dataloader.py").write_text(loader)
    for name in ("train.yaml", "final.pt"):
        (folder / name).touch()


def is_set_up(start):
    """Setting a target up takes a download."""
    return folder_of({"arm": "arm64"}.get(start, start)).exists()


def as_run_here(line):
    """The line, or as much of it as this machine can run; and the error that is then expected, if any."""
    if re.match("python3 -m venv|pip install", line):  # They would change the environment, or take gigabytes.
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert {name for each in re.findall(r"\.\[(.*?)\]", line) for name in each.split(",")} <= set(extras)
        return f"bash -n <<'END'\n{line}\nEND", None
    if line.startswith("make "):  # One of them runs this test, and another test runs the demo.
        return f"{line} --dry-run -C '{ROOT}'", None
    if line.startswith("modelport serve"):  # With the line that calls it.
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        return f"trap 'kill $!' EXIT; {line.replace('&', f'--port {port} &').replace(':8000', f':{port}')}", None
    if "-m pytest" in line:  # It exits 5 where every test of a folder is skipped.
        return f"{line} --collect-only -q -c '{ROOT / 'pyproject.toml'}' -p no:cacheprovider || [ $? = 5 ]", None
    if line.startswith("python benchmarks/"):
        return f"{line} --help", None
    if line.startswith("tritonserver") or (re.search("(env|--to) paddle-lite|--model_file", line) and not has_lite()):
        return "true", None
    if (target := re.search("(?:env |--target |out/)(arm|web)", line)) and not is_set_up(target[1]):
        return "true", None
    if "env estimator" in line:
        return line.partition(" --python")[0], "Estimators need TensorFlow 2.15"
    if "--to trt" in line and not this_gpu().name:
        return line, "needs"
    for recipe, module in (("wenet", "wenet"), ("deepfilternet", "df")):
        if f"recipe {recipe}" in line and not importlib.util.find_spec(module):
            return line, recipe
    return line + "".join(f" --budget {seconds}" for start, seconds in BUDGETS.items() if line.startswith(start)), None


WITH_COMMANDS = [slow(page) if page.stem in SLOW_PAGES else page for page in PAGES if commands(page)]


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.stem)
def test_the_commands_of_a_page_work(page, tmp_path):
    prepare(tmp_path, page)
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    variables |= {"MODELPORT_ARM64": str(folder_of("arm64")), "MODELPORT_WEB": str(folder_of("web"))}
    if has_lite():  # So that `modelport env` finds it made.
        (environments := tmp_path / "data/modelport/envs").mkdir(parents=True)
        (environments / "paddle-lite").symlink_to(lite_python().parents[1])
        variables["XDG_DATA_HOME"] = str(tmp_path / "data")
    for line in commands(page):
        script, error = as_run_here(line)
        done = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == (2 if error else 0), f"{line}\n{done.stdout[-1000:]}{done.stderr[-2000:]}"
        assert not error or re.search(f"(?m)^error: .*{error}", done.stderr, re.IGNORECASE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
        text = (page.parent / target if target else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in headings, f"{target}#{anchor}"


def test_the_manual_names_every_command_and_flag():
    import typer

    from modelport.cli import app

    manual, pending = "".join(page.read_text() for page in PAGES), [typer.main.get_command(app)]
    for command in pending:
        pending += getattr(command, "commands", {}).values()
        flags = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]
        assert [word for word in (command.name or "", *flags) if word not in manual] == []
