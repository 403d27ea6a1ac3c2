"""Sparse and late-interaction encoders with random weights, against their own `encode`."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import MultiVectorEncoder, SparseEncoder
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from sentence_transformers.sentence_transformer.modules import Pooling
from sentence_transformers.sparse_encoder.modules import SparseAutoEncoder, SpladePooling

import modelport
from tests.runtime.tasks.tiny_models import TEXTS, bert
from tests.tiers import mostly_slow

pytestmark = pytest.mark.filterwarnings("ignore:.*was cut to")

UNSEEN = [*TEXTS, "who made the film ? " * 20, "."]
PROMPTS = {"query": "who ", "document": "this is "}


def splade(folder, pooling, **settings):
    first = Transformer(str(bert(folder, transformers.BertForMaskedLM)), transformer_task="fill-mask", query_length=9)
    return SparseEncoder(modules=[first, pooling], prompts=PROMPTS, **settings)


def autoencoder(folder):
    modules = [
        Transformer(str(bert(folder, transformers.BertModel))),
        Pooling(16),
        SparseAutoEncoder(16, 64, k=5, k_aux=5),
    ]
    return SparseEncoder(modules=modules)


def colbert(folder, mask, **settings):
    first = Transformer(str(bert(folder, transformers.BertModel)), **settings)
    by_token = {"module_input_name": "token_embeddings"}
    dense = Dense(16, 8, bias=False, activation_function=torch.nn.Identity(), **by_token)
    return MultiVectorEncoder(modules=[first, dense, mask, Normalize(**by_token)], prompts=PROMPTS)


MODELS = {
    "splade": lambda folder: splade(folder, SpladePooling("max")),
    "splade by sums": lambda folder: splade(
        folder, SpladePooling("sum", "log1p_relu", chunk_size=4), max_active_dims=6
    ),
    "sparse autoencoder": autoencoder,
    "colbert": lambda folder: colbert(
        folder, MultiVectorMask([".", ","]), query_expansion={"strategy": "fixed", "length": 12}, document_length=20
    ),
    "attended expansion": lambda folder: colbert(
        folder,
        MultiVectorMask(["the"], skiplist_tasks=["query", "document"]),
        query_expansion={"strategy": "min", "length": 10, "attend": True, "token": "one"},
        query_length=30,
    ),
    "no expansion": lambda folder: colbert(folder, MultiVectorMask(keep_only_token_ids=[2, 5, 7, 8])),
}


@pytest.mark.parametrize("name", mostly_slow(MODELS, 3))
def test_predict_gives_what_encode_gives_for_queries_and_documents(tmp_path, name):
    source = MODELS[name](tmp_path / "bert").eval()
    source.save(str(tmp_path / "model"), create_model_card=False)
    source = type(source)(str(tmp_path / "model"))
    report = modelport.export(tmp_path / "model", None, tmp_path / "out", budget=1, with_kernels=True)
    model = modelport.load(tmp_path / "out")
    assert model.task == "embed", report.warnings
    own = {"max_active_dims": 3} if isinstance(source, SparseEncoder) else {"truncate_dim": 4}
    for prompt, encode in ((None, source.encode), ("query", source.encode_query), ("document", source.encode_document)):
        for options in ({}, own):
            got, wanted = model.predict(UNSEEN, prompt_name=prompt, **options), encode(UNSEEN, **options)
            for ours, theirs in zip(got, wanted, strict=True):
                np.testing.assert_allclose(ours, theirs.to_dense().numpy(), atol=1e-4, strict=True)
    np.testing.assert_allclose(model.predict(UNSEEN[0]), source.encode(UNSEEN[0]).to_dense(), atol=1e-4)
