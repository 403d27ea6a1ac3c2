"""A tiny bundle with random weights for each kind of route."""

import json

import modelport  # isort: skip - switches telemetry off
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WORDS = ["a", "bad", "film", "good", "one", "short", "who", "made", "the", "this", "example", "is", "in", "."]
TEXT_LIMIT, CONTEXT = 64, 4096
_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
_TEMPLATE = (
    "{% for each in messages %}<s>{{ each.role }}: {{ each.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def _bert(kind, *labels):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(words)}, model_max_length=TEXT_LIMIT)
    settings = _SIZES | {"vocab_size": len(words), "max_position_embeddings": TEXT_LIMIT, "initializer_range": 0.3}
    named = {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
    return kind(transformers.BertConfig(**settings, **named if labels else {})), tokenizer


def _chat(folder):
    """A token is a byte."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", chat_template=_TEMPLATE)
    sizes = _SIZES | {"hidden_size": 128, "num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
    config = transformers.LlamaConfig(
        vocab_size=258, bos_token_id=256, eos_token_id=257, initializer_range=0.05, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    model.generation_config.suppress_tokens = [*range(94, 220), *range(221, 256)]  # All but printable ASCII.
    return model, tokenizer


def _speech(folder):
    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps({"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4, "A": 5}))
    parts = transformers.Wav2Vec2FeatureExtractor(), transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    layers = {"conv_dim": (8, 8), "conv_kernel": (40, 40), "conv_stride": (40, 40), "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(vocab_size=6, num_conv_pos_embeddings=4, **layers, **_SIZES)
    return transformers.Wav2Vec2ForCTC(config), transformers.Wav2Vec2Processor(*parts)


_FROM_FOLDERS = {
    "embed": lambda _: _bert(transformers.BertModel),
    "rerank": lambda _: _bert(transformers.BertForSequenceClassification, "score"),
    "labels": lambda _: _bert(transformers.BertForSequenceClassification, "contradiction", "neutral", "entailment"),
    "chat": _chat,
    "speech": _speech,
}
NAMES = (*_FROM_FOLDERS, "segment")


def build(name, work):
    """What is already there is not built again."""
    if (bundle := work / name).exists():
        return bundle
    torch.manual_seed(0)
    work.mkdir(parents=True, exist_ok=True)
    if name == "segment":
        pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(pixels).save(sample := work / "sample.png")
        task = {"name": "segment", "labels": [f"class {n}" for n in range(12)], "picture": {"size": (16, 16)}}
        modelport.export(torch.nn.Conv2d(3, 12, 3, padding=1).eval(), sample, bundle, task=task, budget=1)
        return bundle
    for part in _FROM_FOLDERS[name](source := work / f"{name}-source"):
        part.save_pretrained(source)
    modelport.export(source, None, bundle, **{"precision": "int8"} if name == "chat" else {"budget": 1})
    return bundle


def serve_arguments(work, names=NAMES):
    return [each for name in names for each in (build(name, work), "--name", name)]
