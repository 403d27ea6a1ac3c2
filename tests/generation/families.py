"""Tiny language models with random weights, one of each family."""

import dataclasses
import json

import torch
import transformers

from modelport.backends.huggingface.generation import habits_of, rules_of
from modelport.generation.rules import HABITS, RULES

VOCABULARY = 96
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
_WIDE = {"intermediate_size": 96, "max_position_embeddings": 128}
_GROUPED = _WIDE | {"num_key_value_heads": 2}
_WINDOW = _GROUPED | {"sliding_window": 6}
_MIXED = _WINDOW | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "mistral": _WINDOW,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 24},
    "gemma": _WIDE | {"num_key_value_heads": 1, "head_dim": 16},
    "gemma2": _MIXED,
    "gemma3_text": _MIXED,
    "phi": _WIDE,
    "phi3": _WINDOW | {"original_max_position_embeddings": 128},
    "olmo2": _GROUPED,
    "granite": _GROUPED | {"logits_scaling": 2.0, "embedding_multiplier": 3.0},
    "cohere": _GROUPED,
    "stablelm": _GROUPED,
    "starcoder2": _WINDOW,
    "gpt2": {"n_positions": 128},
    "gpt_neox": _WIDE,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6, "max_position_embeddings": 128},
    "gptj": {"rotary_dim": 8, "n_positions": 128},
    "gpt_bigcode": {"n_positions": 128},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "max_position_embeddings": 128, "init_std": 0.2},
    "bloom": {},
    "falcon": {"max_position_embeddings": 128},
    "mpt": {"max_seq_len": 128},
}


def language_model(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SHARED | FAMILIES.get(family, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def constants_of(model):
    """As a bundle stores them."""
    return json.loads(json.dumps({RULES: rules_of(model).as_constant(), HABITS: dataclasses.asdict(habits_of(model))}))


def own_tokens(model, inputs, **options):
    return model.generate(**{name: torch.as_tensor(array) for name, array in inputs.items()}, **options).tolist()


def byte_tokenizer(special):
    """Every byte is a token, so a character may take several."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return tokenizer
