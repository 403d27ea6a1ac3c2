"""Sources that are more than a folder of weights and a tokenizer."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import modelport
from tests.runtime.tasks.tiny_models import SIZES, SPECIAL, TEXTS, WORDS, Settled, bert, saved, tokenizer


def test_an_adapter_is_merged_into_its_base_and_brings_its_head(tmp_path):
    import peft

    base = bert(tmp_path / "base", transformers.BertModel)
    model = transformers.BertForSequenceClassification.from_pretrained(base, num_labels=3)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        wanted = adapted(**tokenizer()(TEXTS[1], return_tensors="pt")).logits.softmax(1).max()
    assert Settled(tmp_path / "adapter")(TEXTS[1:2])[0]["score"] == pytest.approx(float(wanted), abs=1e-5)
    shutil.rmtree(base)
    with pytest.raises(modelport.InputError, match=r"Cannot load the Hugging Face model .*base"):
        Settled(shutil.copytree(tmp_path / "adapter", tmp_path / "orphan"))


def test_a_folder_of_onnx_alone_uses_the_tokenizer_beside_it(tmp_path):
    folder = bert(tmp_path / "model", transformers.BertForSequenceClassification, "xyz")
    wanted = transformers.pipeline("text-classification", str(folder))(TEXTS)
    model = transformers.BertForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    inputs, axes = dict(tokenizer()(TEXTS, padding=True, return_tensors="pt")), {0: "batch", 1: "length"}
    names = ["input_ids", "attention_mask", "token_type_ids"]
    (folder / "onnx").mkdir()
    options = {"input_names": names, "output_names": ["logits"], "dynamic_axes": dict.fromkeys(names, axes)}
    torch.onnx.export(model, (inputs,), folder / "onnx/model.onnx", dynamo=False, **options)
    (folder / "model.safetensors").unlink()
    assert Settled(folder)(TEXTS) == [pytest.approx(each, abs=1e-5) for each in wanted]
    alone = shutil.copy(folder / "onnx/model.onnx", tmp_path / "alone.onnx")
    got = Settled(alone, task="classify", tokenizer=str(folder / "tokenizer.json"), samples=None)(TEXTS)
    assert [each["score"] for each in got] == pytest.approx([each["score"] for each in wanted], abs=1e-5)


def test_roberta_is_cut_to_the_positions_that_it_can_use(tmp_path):
    config = transformers.RobertaConfig(vocab_size=len(SPECIAL + WORDS), max_position_embeddings=20, **SIZES)
    ours = Settled(saved(tmp_path / "model", transformers.RobertaModel, config, tokenizer(int(1e30))))
    (answer,) = ours.predictor.answers(["good " * 50], {})
    assert answer.tokens == 18 and np.isfinite(answer.value).all()


def test_a_revision_is_where_every_file_comes_from(tmp_path, monkeypatch):
    from huggingface_hub import constants

    commits = {"main": "a" * 40, "v1": "b" * 40}
    (refs := tmp_path / "hub/models--org--name/refs").mkdir(parents=True)
    for name, commit in commits.items():
        bert(refs.parent / "snapshots" / commit, transformers.BertForSequenceClassification, [name, "other"])
        (refs / name).write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    from modelport.backends.huggingface.source import open_pretrained
    from modelport.build.sources.source import Context

    source = open_pretrained("org/name@v1", Context(threads=torch.get_num_threads()))
    assert (source.name, list(source.encoder.labels)) == ("hf:org/name@v1", ["v1", "other"])
    with pytest.raises(modelport.InputError, match="Cannot get the revision v2 of org/name"):
        open_pretrained("org/name@v2", Context(threads=1))


@pytest.mark.parametrize(
    ("name", "wrapped", "line"),
    [
        (
            "last.ckpt",
            lambda weights: {"state_dict": weights, "pytorch-lightning_version": "2"},
            "load_from_checkpoint(",
        ),
        ("best.pt", lambda weights: {"model_state_dict": weights}, "load_state_dict(weights['model_state_dict'])"),
        ("weights.pth", lambda weights: weights, "load_state_dict(weights)"),
    ],
)
def test_a_checkpoint_is_answered_with_the_model_file_to_write(tmp_path, name, wrapped, line):
    torch.save(wrapped(torch.nn.Linear(2, 2).state_dict()), tmp_path / name)
    with pytest.raises(modelport.InputError, match="is a checkpoint") as caught:
        Settled(tmp_path / name)
    assert "def get_model():" in str(caught.value) and line in str(caught.value)
    assert name in str(caught.value).partition("def get_model")[2]
