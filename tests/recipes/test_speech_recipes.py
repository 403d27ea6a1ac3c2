import pytest
import torch

import modelport
from modelport.recipes import deepfilternet, wave_classifier, wenet
from tests.driving import command, write_model

MODEL = """
    from typing import Dict

    class Wave(nn.Module):
        def __init__(self, labels):
            super().__init__()
            self.front, self.head = nn.Conv1d(1, 32, 400, 160), nn.Linear(32, labels)

        @classmethod
        def from_pretrained(cls, pretrained_model_name_or_path, num_labels):
            torch.manual_seed(len(pretrained_model_name_or_path))
            return cls(num_labels)

        def forward(self, inputs: torch.Tensor) -> Dict[str, torch.Tensor]:
            return {"probs": self.head(self.front(inputs[:, None]).relu().mean(2)).softmax(1)}
"""


def vocabulary(folder, labels=b"yes\nno\nother\n", unpadded=b"*tags\n*labels\n"):
    folder.mkdir()
    (folder / "labels.txt").write_bytes(labels)
    (folder / "non_padded_namespaces.txt").write_bytes(unpadded)
    return folder


@pytest.mark.slow
def test_the_four_files_open_in_plain_torch_and_other_files_stay(tmp_path, monkeypatch):
    write_model(tmp_path / "my_waves.py", MODEL)
    vocabulary(tmp_path / "vocabulary")
    folder = tmp_path / "serialization_dir"
    folder.mkdir()
    for name in ("notes.txt", "trace_model.zip"):
        (folder / name).write_text("old")
    done = command("recipe", "wave-classifier", "--model_class", "my_waves:Wave", cwd=tmp_path)
    assert done.stdout.split()[1::2] == ["verified", "unjudged"] * 2
    monkeypatch.syspath_prepend(tmp_path)
    audio = torch.randn(2, 9000)
    expected = __import__("my_waves").Wave.from_pretrained("best", 3)(audio)["probs"]
    for name in ("trace_model", "trace_quant_model", "script_model", "script_quant_model"):
        saved = torch.jit.load(folder / f"{name}.zip")
        assert ("quantized::linear_dynamic" in str(saved.inlined_graph)) == ("quant" in name)
        assert any(name.endswith("front.weight") for name, _ in saved.named_parameters())
        torch.testing.assert_close(saved(audio)["probs"], expected, rtol=0, atol=0.02 if "quant" in name else 1e-5)
    assert (folder / "notes.txt").read_text() == "old"


@pytest.mark.parametrize(
    ("labels", "unpadded", "count"),
    [
        (b"\xef\xbb\xbfyes\r\nno\r\n\r\n", b"\xef\xbb\xbf*labels\r\n", 2),
        ("yes\nno".encode("utf-16"), b"labels", 2),
        (b"yes\rno\r", b"*labels", 2),
        (b"@@UNKNOWN@@\nyes\nno\n", b"*tags\n", 4),
    ],
)
def test_labels_are_counted_however_the_file_was_saved(tmp_path, labels, unpadded, count):
    assert wave_classifier.count_labels(vocabulary(tmp_path / "words", labels, unpadded)) == count


@pytest.mark.parametrize(
    ("recipe", "words", "message"),
    [
        (wave_classifier, "--model-class Wave", "write module:Class"),
        (wave_classifier, "--model-class a:B --vocabulary-dir nowhere", "labels.txt does not exist"),
        (wenet, "--config here --checkpoint here", "nothing to write"),
        (wenet, "--config here --checkpoint gone --output_file a", "gone does not exist"),
        (wenet, "--config here --checkpoint here --output_file here", "would be overwritten"),
        (wenet, "--config here --checkpoint here --output_file a --output-quant-file a", "the same file"),
        (wenet, "--config here --checkpoint here --output a", "unrecognized arguments"),
        (deepfilternet, "out -m nowhere", "config.ini does not exist"),
        (deepfilternet, "out --epoch soon", "--epoch takes best"),
        (deepfilternet, "out -o other --output_dir other", "pretrained DeepFilterNet3 is not in"),
    ],
)
def test_bad_flags_are_refused_before_any_work(tmp_path, monkeypatch, recipe, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "here").touch()
    with pytest.raises(modelport.InputError, match=message):
        recipe.main(words.split())
    assert [path.name for path in tmp_path.iterdir()] == ["here"]


@pytest.mark.parametrize("flag", ["-v", "--version"])
def test_deepfilternet_tells_its_version(flag):
    assert command("recipe", "deepfilternet", flag).stdout.startswith("DeepFilterNet ")
