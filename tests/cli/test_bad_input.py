"""Bad input gets one message and exit status 2, and nothing is written or replaced."""

import numpy as np
import pytest
import torch

from tests.driving import command, write_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    model = torch.nn.Conv1d(2, 3, 1).eval()
    write_model(folder / "net.py", "def get_model():\n    return nn.Conv1d(2, 3, 1).eval()")
    write_model(folder / "raises.py", "def get_model():\n    raise KeyError('no checkpoint')")
    (folder / "typo.py").write_text("def get_model(:")
    torch.onnx.export(model, (torch.ones(1, 2, 4),), folder / "good.onnx", input_names=["input"], dynamo=False)
    torch.jit.script(model).save(folder / "good.pt")
    torch.save(model.state_dict(), folder / "weights.pt")
    good = np.ones((1, 2, 4), np.float32)
    np.savez(folder / "good.npz", input=good)
    np.savez(folder / "name.npz", audio=good)
    np.savez(folder / "dtype.npz", input=good.astype(np.float64))
    np.savez(folder / "rank.npz", input=good[None])
    for name in ("good.onnx", "good.pt", "good.npz"):
        whole = (folder / name).read_bytes()
        (folder / name.replace("good", "cut")).write_bytes(whole[: len(whole) // 2])
    (folder / "cut.pt2").write_bytes((folder / "cut.pt").read_bytes())
    (folder / "notes").mkdir()
    (folder / "notes" / "precious.txt").write_text("mine")
    command("export", "good.onnx", "--to", "onnx", "-o", "bundle", cwd=folder)
    return folder


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.py", "absent.py does not exist"),
        ("cut.onnx", "cut.onnx is truncated"),
        ("cut.pt", "cut.pt is truncated"),
        ("cut.pt2", "cut.pt2 is truncated"),
        ("weights.pt", "is a checkpoint"),
        ("raises.py", "raises.py:4: get_model() raised KeyError: 'no checkpoint'"),
        ("typo.py", "typo.py:1: importing it raised SyntaxError"),
        ("net.py:build", "has no function build"),
        ("net.py", "needs samples"),
        ("net.py --samples absent.npz", "absent.npz"),
        ("good.onnx --samples cut.npz", "cut.npz"),
        ("net.py --samples name.npz", 'name.npz has "audio", but the model takes input'),
        ("net.py --samples dtype.npz", '"input" float64[1, 2, 4]'),
        ("net.py --samples rank.npz", '"input" float32[1, 1, 2, 4]'),
        ("good.onnx --samples name.npz", 'unknown input "audio"'),
        ("good.onnx --samples dtype.npz", "dtype float64, expected float32"),
        ("good.onnx --samples rank.npz", "rank 4; expected rank 3"),
        ("good.onnx -o bundle", "--force"),
        ("good.onnx -o notes --force", "not a bundle"),
        ("bundle/onnx-fp32/forward.onnx -o bundle --force", "inside the output"),
        ("good.onnx --to coreml", '"coreml" is unknown'),
        ("good.onnx --precision int3", '"int3" is unknown'),
        ("good.onnx --precision int4", "int4 is for Hugging Face models that generate text"),
        ("good.onnx --to ts-trace", "cannot be written as ts-trace"),
        ("good.onnx --budget 0", "--budget is 0"),
        ("good.onnx --colour red", "Unknown option --colour"),
    ],
)
def test_is_refused(folder, arguments, message):
    before = snapshot(folder)
    output = [] if " -o " in arguments else ["-o", "new"]
    done = command("optimize", *arguments.split(), *output, cwd=folder, status=2)
    assert message in done.stderr and done.stderr.count("error:") == 1
    assert done.stdout == ""
    assert snapshot(folder) == before
