"""Tiny models with random weights: a language model of each family, one that chats, and a Whisper."""

import json

import torch
import transformers

from modelport.backends.huggingface.generation import generation_constants, rules_of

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
    return json.loads(json.dumps(generation_constants(model, rules_of(model))))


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


TEMPLATE = """{% for message in messages %}
{% if message.role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}
{% generation %}{{ bos_token + message.role + ': ' + message.content + eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}assistant: {% endif %}"""


def save_chat_model(folder):
    inner = byte_tokenizer(["<s>", "</s>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    tokens = {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 257}
    model = language_model("qwen2", max_position_embeddings=4096, initializer_range=0.08, **tokens)
    model.config.tokenizer_class = "PreTrainedTokenizerFast"
    model.generation_config.update(max_new_tokens=12, suppress_tokens=[*range(94, 256), 257])
    for part in (model, tokenizer):
        part.save_pretrained(folder)


SPECIAL = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "notimestamps"]
END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, _, UNTIMED = range(256, 264)


def save_whisper(folder):
    """Its window is two seconds."""
    inner = byte_tokenizer(f"<|{name}|>" for name in SPECIAL)
    inner.add_tokens([f"<|{tick / 50:.2f}|>" for tick in range(101)])
    tokenizer = transformers.WhisperTokenizer(tokenizer_object=inner)
    processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(16, chunk_length=2), tokenizer)
    tokens = {"pad_token_id": END, "bos_token_id": END, "eos_token_id": END, "decoder_start_token_id": START}
    sizes = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
    }
    places = {"max_source_positions": 100, "max_target_positions": 20, "begin_suppress_tokens": None}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        vocab_size=365, d_model=32, num_mel_bins=16, init_std=0.6, **tokens | sizes | places
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        max_length=20,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        forced_decoder_ids=[[1, None], [2, TRANSCRIBE]],
        no_timestamps_token_id=UNTIMED,
        max_initial_timestamp_index=10,
        is_multilingual=True,
        alignment_heads=[[0, 1], [0, 0]],
        suppress_tokens=[*range(94, 256), *range(START, UNTIMED)],
        **tokens,
    )
    for part in (model, processor):
        part.save_pretrained(folder)
    return model, processor
