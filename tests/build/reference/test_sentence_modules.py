"""Models of sentence-transformers, with their weights or in ONNX alone, against `encode` and `predict`."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from modelport import InputError
from tests.runtime.tasks.tiny_models import TEXTS, Settled, bert, tokenizer

pytestmark = pytest.mark.slow

PROMPTS = {"query": "who made the ", "document": "this is a short example . ", "short": "a "}
PAIRS = [(TEXTS[0], text) for text in TEXTS]


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, token_type_ids, attention_mask):
        return self.model(input_ids=input_ids, token_type_ids=token_type_ids, attention_mask=attention_mask)[0]


def to_onnx(folder, kind, output):
    model = FirstOutput(kind.from_pretrained(folder, attn_implementation="eager")).eval()
    inputs = dict(tokenizer()(TEXTS, padding=True, return_tensors="pt"))
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    options = {"input_names": list(inputs), "output_names": [output], "dynamic_axes": axes}
    torch.onnx.export(model, tuple(inputs.values()), folder / "model.onnx", dynamo=False, **options)
    return folder / "model.onnx"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = bert(tmp_path_factory.mktemp("base"), transformers.BertModel)
    return folder, to_onnx(folder, transformers.BertModel, "last_hidden_state")


def saved(base, folder, later, in_onnx=False, **settings):
    torch.manual_seed(0)
    model = SentenceTransformer(modules=[modules.Transformer(str(base[0]), max_seq_length=14), *later], **settings)
    model.save(str(folder), create_model_card=False)
    if in_onnx:
        (folder / "model.safetensors").unlink()
        shutil.copy(base[1], folder)
    return model


def assert_same(ours, model, **options):
    np.testing.assert_allclose(ours(TEXTS, **options), model.encode(TEXTS, **options), atol=2e-5)


@pytest.mark.parametrize(
    "later",
    [
        lambda: [modules.Pooling(16, "cls"), modules.Normalize()],
        lambda: [modules.Pooling(16, "lasttoken"), modules.Dense(16, 8), modules.Normalize()],
        lambda: [modules.Pooling(16, ("max", "mean", "weightedmean", "mean_sqrt_len_tokens", "cls"), False)],
    ],
    ids=["cls", "dense", "all modes"],
)
def test_an_embedder_in_onnx_alone_follows_its_modules(base, tmp_path, later):
    model = saved(base, tmp_path / "model", later(), True, prompts=PROMPTS, default_prompt_name="short")
    ours = Settled(tmp_path / "model")
    assert ours.record.needs_format_5
    assert_same(ours, model)
    assert_same(ours, model, prompt_name="query", truncate_dim=4, normalize_embeddings=True)


def test_a_graph_that_is_named_with_its_tokenizer_follows_that_folder(base, tmp_path):
    model = saved(base, folder := tmp_path / "model", [modules.Pooling(16, "cls")], True)
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 9}))
    model.max_seq_length = 9
    assert_same(Settled(folder / "model.onnx", task="embed", tokenizer=str(folder)), model)


def test_the_pooling_can_be_described_by_hand(base, tmp_path):
    model = saved(base, tmp_path / "model", [modules.Pooling(16, "max"), modules.Normalize()])
    model.max_seq_length, graph = 48, shutil.copy(base[1], tmp_path / "alone.onnx")
    task = {"name": "embed", "tokenizer": str(base[0]), "pooling": "max", "normalize": True}
    assert_same(Settled(tmp_path / graph, task=task), model)


def test_modules_that_cannot_be_followed_leave_no_task(base, tmp_path):
    saved(base, tmp_path / "model", [modules.Pooling(16), modules.Dense(16, 16, use_residual=True)], True)
    ours = Settled(tmp_path / "model")
    assert ours.record is None and "settings that modelport does not follow" in ours.warnings[0]


@pytest.mark.parametrize("settings", [{}, {"default_prompt_name": "short", "truncate_dim": 6}], ids=["plain", "saved"])
def test_named_prompts_and_widths_are_those_of_encode(base, tmp_path, settings):
    later = [modules.Pooling(16, include_prompt=not settings), modules.Dense(16, 12), modules.Normalize()]
    model = saved(base, tmp_path / "model", later, prompts=PROMPTS, **settings)
    ours = Settled(tmp_path / "model")
    assert not ours.record.needs_format_5
    for options in ({}, {"prompt": "good "}, {"prompt": ""}, {"truncate_dim": 9}, {"truncate_dim": 3}):
        assert_same(ours, model, **options)
    np.testing.assert_allclose(ours(TEXTS, prompt_name="query"), model.encode_query(TEXTS), atol=2e-5)
    np.testing.assert_allclose(ours(TEXTS, prompt_name="document"), model.encode_document(TEXTS), atol=2e-5)
    with pytest.raises(InputError, match=r"no prompt named 'passage'\. Choose from query, document, short"):
        ours(TEXTS, prompt_name="passage")


@pytest.mark.parametrize("activation", [torch.nn.Identity(), torch.nn.Sigmoid(), torch.nn.Tanh()], ids=str)
def test_a_reranker_in_onnx_alone_keeps_its_activation(tmp_path, activation):
    kind = transformers.BertForSequenceClassification
    model = CrossEncoder(str(bert(tmp_path / "base", kind, num_labels=1)), activation_fn=activation)
    model.save(str(folder := tmp_path / "model"), create_model_card=False)
    to_onnx(folder, kind, "logits")
    (folder / "model.safetensors").unlink()
    ours = Settled(folder)
    if isinstance(activation, torch.nn.Tanh):
        assert ours.record is None and "pass through Tanh" in ours.source.warnings[0]
    else:
        np.testing.assert_allclose(ours(PAIRS), model.predict(PAIRS), atol=1e-5)
