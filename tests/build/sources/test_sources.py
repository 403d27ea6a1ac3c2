import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import modelport
from modelport.build.sources.model_file import ModelFile
from tests.driving import assert_same_answers, command, export, in_process, randn, write_model


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 6), nn.Linear(6, 2)

    def forward(self, x):
        return self.classify(self.encoder(x).relu())

    def classify(self, hidden):
        return self.head(hidden).softmax(-1)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".pt", ".pt2"])
def test_a_saved_model_is_a_source(suffix, tmp_path):
    model, path, example = Small().eval(), tmp_path / f"model{suffix}", (torch.randn(2, 4),)
    if suffix == ".onnx":
        names = {"input_names": ["x"], "output_names": ["output_0"], "dynamic_axes": {"x": {0: "rows"}}}
        torch.onnx.export(model, example, path, dynamo=False, **names)
    elif suffix == ".pt":
        torch.jit.script(model).save(path)
    else:
        torch.export.save(torch.export.export(model, example, dynamic_shapes=[{0: torch.export.Dim("rows")}]), path)
    samples = randn((3, 4)) if suffix == ".pt" else None  # The other two state their inputs.
    modelport.export(path, samples, tmp_path / "out", to=["onnx", "openvino"], budget=1)
    assert_same_answers(modelport.load(tmp_path / "out"), model, randn((1, 4), (9, 4)))
    assert "x:" in command("inspect", path).stdout


def test_an_importable_model_goes_to_a_worker_and_a_closure_does_not(tmp_path):
    model = nn.Sequential(nn.Linear(4, 2)).eval()
    assert modelport.export(model, np.ones((1, 4), np.float32), tmp_path / "sent", budget=1).warnings == ()
    (warning,) = export(model, np.ones((1, 4), np.float32), tmp_path / "here").warnings
    assert "exported in this process" in warning


def test_a_model_that_a_worker_would_rebuild_differently_is_exported_here(tmp_path, monkeypatch):
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, input: input.abs())
    model, samples = nn.Sequential(nn.Linear(4, 8), nn.ReLU()).eval(), randn((2, 4), name="input")
    report = modelport.export(model, samples, tmp_path / "out", budget=1)
    assert "other answers there" in report.warnings[0]
    assert_same_answers(modelport.load(tmp_path / "out"), model, samples)


def test_a_layer_that_writes_into_its_weights_does_not_change_the_callers(tmp_path):
    model = nn.Embedding(5, 16, max_norm=0.1).eval()
    before = model.weight.detach().clone()
    with contextlib.suppress(modelport.VerificationError):
        export(model, [torch.tensor([1, 2])], tmp_path / "out", to="ts-trace")
    assert torch.equal(model.weight, before)


def test_code_that_cannot_be_read_is_reported(tmp_path):
    scope = {"nn": nn, "__name__": "prompt"}
    exec("class Typed(nn.Module):\n    def forward(self, x):\n        return x + 1", scope)
    report = export(scope["Typed"]().eval(), randn((2, 4)), tmp_path / "out")
    assert any("Typed cannot be read" in warning for warning in report.warnings)


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_a_wrapper_is_taken_off(wrap, tmp_path):
    model = Small().eval()
    export(wrap(in_process(model)), randn((2, 4)), tmp_path / "out", opset=13)
    assert_same_answers(modelport.load(tmp_path / "out"), model, randn((3, 4)))
    assert "opset 13" in command("inspect", tmp_path / "out/onnx-fp32/forward.onnx").stdout


def test_submodules_and_methods_are_entries_fed_from_a_run_of_the_whole(tmp_path):
    model = Small().eval()
    export(model, randn((2, 4), (3, 4)), tmp_path / "out", entry=["encoder", "classify"])
    loaded, x = modelport.load(tmp_path / "out"), torch.randn(5, 4)
    hidden = np.maximum(loaded.entry("encoder")(x)["output_0"], 0)
    np.testing.assert_allclose(loaded.entry("classify")(hidden=hidden)["output_0"], model(x).detach(), atol=1e-6)
    with pytest.raises(modelport.InputError, match="several entries"):
        loaded(x)


def test_a_model_of_parts_carries_its_constants_and_assets(tmp_path):
    (tmp_path / "config.ini").write_text("[a]")
    small = in_process(Small().eval())
    model = modelport.Model({"all": small, "top": small.classify}, {"sos": 7}, {"config.ini": tmp_path / "config.ini"})
    samples = {"all": randn((2, 4)), "top": randn((2, 6), name="hidden")}
    modelport.export(model, samples, tmp_path / "out", to=["onnx", "ts-script"], budget=1)
    loaded = modelport.load(tmp_path / "out", "ts-script")
    assert (loaded.entries, loaded.constants, loaded.assets["config.ini"].read_text()) == (
        ("all", "top"),
        {"sos": 7},
        "[a]",
    )
    assert_same_answers(loaded.entry("top"), small.classify, randn((3, 6), name="hidden"))


def test_a_flag_gives_the_very_subclass_that_its_annotation_names(tmp_path):
    source = "from pathlib import PosixPath\ndef get_model(out: PosixPath):\n    pass"
    file = ModelFile(write_model(tmp_path / "subclass.py", source), "get_model")
    assert file.parse(["--out", str(tmp_path)], {}) == {"out": tmp_path}


def test_parameters_become_typed_flags(tmp_path):
    source = """
        from pathlib import Path
        from typing import Literal
        def get_model(checkpoint: Path, width=4, bias=True, act: Literal["a", "b"] = "a", sizes: list[int] = ()):
            pass
        def get_samples(gain: float = 1):
            pass
    """
    file = ModelFile(write_model(tmp_path / "typed.py", source), "get_model")
    flags = ["--checkpoint", "a b", "--width=-3", "--no-bias", "--act", "b", "--sizes", "1,2", "--gain", "2"]
    wanted = {"checkpoint": Path("a b"), "width": -3, "bias": False, "act": "b", "sizes": [1, 2], "gain": 2.0}
    assert file.parse(flags, {}) == wanted
    others = ["--gain", "-1e-3", "--sizes", "-1", "2", "--bias", "No", "--width", "1", "--width", "2"]
    assert file.parse(others, {}) == {"gain": -0.001, "sizes": [-1, 2], "bias": False, "width": 2}
    for bad, message in ((["--width", "x"], "--width takes one int"), (["--widht", "1"], "Unknown option --widht")):
        with pytest.raises(modelport.InputError, match=message):
            file.parse(bad, {})
    with pytest.raises(modelport.InputError, match="needs --checkpoint"):
        file.call("get_model", {})


def test_a_hugging_face_folder_brings_its_tokenizer_labels_and_length_limit(tmp_path):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "very"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 32, "max_position_embeddings": 40}
    config = transformers.DistilBertConfig(vocab_size=len(words), id2label={0: "sad", 1: "glad"}, **sizes)
    model = transformers.DistilBertForSequenceClassification(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "tiny")
    (tmp_path / "dev.csv").write_text("text,label\ngood film,1\nvery very bad film,0\n")
    done = command("export", "tiny", "--to", "onnx", "--samples", "dev.csv", "-o", "out", "--json", cwd=tmp_path)
    (entry,) = json.loads(done.stdout)["entries"]
    assert [spec["name"] for spec in entry["signature"]["inputs"]] == ["input_ids", "attention_mask"]
    assert (entry["signature"]["axes"]["input_ids_1"]["max"], entry["untaken_branches"]) == (40, [])
    batch = tokenizer(["good", "very bad film " * 9], padding=True, return_tensors="pt", return_token_type_ids=False)
    assert_same_answers(modelport.load(tmp_path / "out"), model, [dict(batch)])
    lines = command("run", "out", "--samples", "dev.csv", cwd=tmp_path).stdout.splitlines()
    assert len(lines) == 2 and all(line.endswith(("(sad)", "(glad)")) for line in lines)
    assert not any(str(tmp_path) in file.read_text() for file in (tmp_path / "out").rglob("*.json"))
