"""A tiny model with random weights for each of transformers' architectures, made by rule, and inputs for it."""

import copy
import inspect
import re
import zlib

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 128
MOST_WEIGHTS = 8_000_000
# An architecture gets the first of these heads that it has. Beside each is Optimum's name for the task.
HEADS = {
    "IMAGE_CLASSIFICATION": "image-classification",
    "OBJECT_DETECTION": "object-detection",
    "SEMANTIC_SEGMENTATION": "semantic-segmentation",
    "DEPTH_ESTIMATION": "depth-estimation",
    "CTC": "automatic-speech-recognition",
    "AUDIO_CLASSIFICATION": "audio-classification",
    "SEQ_TO_SEQ_CAUSAL_LM": "text2text-generation",
    "MASKED_LM": "fill-mask",
    "CAUSAL_LM": "text-generation",
    "SEQUENCE_CLASSIFICATION": "text-classification",
}
# The largest value that a setting keeps, by its name. The first pattern that matches decides.
_CAPS = {
    r"vocab_size": VOCABULARY,
    r"^index\w*_heads$": 32,  # With few, an indexer's scores tie at zero, and torch leaves their order open.
    r"^window_size$": 2,
    r"(^|_)(experts_per_tok(en)?|top_?k|moe_k|selected_experts)$": 2,
    r"^(n_group|topk_group|n_groups|mamba_n_groups|n_shared_experts|first_k_dense_replace)$": 1,
    r"(^|_)experts$": 4,
    r"(key_value_heads|kv_heads|_heads?|^n_?heads?)$": 4,
    r"(head_dim|head_size|^d_kv|^d_head|kv_channels|rotary_dim)$": 8,
    r"(intermediate_size|ffn_dim|ffn_hidden_size|^d_ff|^dff|^d_inner|n_inner|feedforward|hidden_dim|mlp_dim)": 32,
    r"(hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_size|embedding_dim|^dim|_rank|^width)$": 32,
    r"(^|_)(layers?|depth)$": 2,
    r"(state_size|d_state|chunk_size|sliding_window|attention_window|num_queries|block_size|local_radius)$": 8,
    r"(max_position_embeddings|n_positions|max_seq_len|context_length)$": 256,
    r"^num_conv_pos_embeddings$": 16,
    r"^image_size$": 64,
    r"layer_period$": 2,
    r"layer_offset$": 1,
}
_LIST_CAPS = {r"depths|layers|num_blocks|block_sizes|heads": 2, r"conv_dim|hidden_sizes|embed_dims?$": 32}
_DERIVED = r"stage_names|out_features|out_indices|num_feat_extract_layers|per_layer_config"
_IF_UNSET = {"decoder_start_token_id": 0, "head_dim": 8, "num_key_value_heads": 4, "num_experts_per_tok": 2}


def listed():
    """Each architecture's class and task, in an order that has nothing to do with its name or kind."""
    found = {}
    for head, task in HEADS.items():
        for kind, names in getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES").items():
            found.setdefault(kind, (names if isinstance(names, str) else names[0], task))
    return dict(sorted(found.items(), key=lambda item: zlib.crc32(item[0].encode())))


def _capped(name, value, caps):
    cap = next((cap for pattern, cap in caps.items() if re.search(pattern, name)), value)
    return min(value, cap)


def _shrunk(settings):
    layers, small = settings.get("num_hidden_layers"), {}
    for name, value in settings.items():
        if re.search(_DERIVED, str(name)) or (name == "num_layers" and "depths" in settings):
            continue
        if value is None:
            value = _IF_UNSET.get(name)
        elif isinstance(value, dict):
            value = _shrunk(value)
        elif type(value) is int and name.endswith(("token_id", "_index")):
            value %= VOCABULARY
        elif type(value) is int:
            value = _capped(name, value, _CAPS)
        elif isinstance(value, list | tuple) and len(value) == layers and "num_stages" not in settings:
            value = _one_of_each(value) if isinstance(value[0], str) else value
        elif isinstance(value, list | tuple) and all(type(each) is int for each in value):
            value = [_capped(name, each, _LIST_CAPS) for each in value]
        small[name] = value
    return small


def _one_of_each(kinds):
    """Two layers, which differ if the model has layers of several kinds."""
    return [kinds[0], next((each for each in kinds if each != kinds[0]), kinds[0])]


def _configs(kind, changes):
    """All shrunk. Then with wider heads, and with only fewer layers, for a model whose widths depend on each other."""
    config = transformers.AutoConfig.for_model(kind)
    settings = config.to_dict() | ({"decoder_start_token_id": 0} if config.is_encoder_decoder else {})
    small = _shrunk(settings) | changes
    yield lambda: type(config).from_dict(small)
    yield lambda: type(config).from_dict(small | {name: 16 for name in small if re.search("head_?dim|d_head", name)})
    shallow = {name: value for name, value in small.items() if re.search("depths|vocab|token_id", name)}
    yield lambda: type(config).from_dict(settings | shallow)


def build(kind, **changes):
    """The model, its samples and its checks. Raises ValueError if the rules give no model that runs."""
    problem = None
    for make_config in _configs(kind, changes):
        try:
            return _build(getattr(transformers, listed()[kind][0]), make_config())
        except Exception as error:
            problem = problem or error
    raise ValueError(f"{type(problem).__name__}: {problem}")


def _build(model_class, config):
    with torch.device("meta"):
        if sum(weight.numel() for weight in model_class(config).parameters()) > MOST_WEIGHTS:
            raise ValueError("it is not tiny")
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    _unsettle(model)
    samples, checks = ([each for each in calls if _takes(model, each)] for calls in _inputs(model))
    if not samples or not checks:
        answer(model, _inputs(model)[0][0])
        raise ValueError("it has no finite answer")
    return model, samples, checks


def _unsettle(model):
    """Many weights start as zeros or ones, or so small that a fault behind them would not show."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point():
                weight += torch.randn_like(weight) * (0.05 if weight.ndim < 2 else 0.5 / weight[0].numel() ** 0.5)


def _inputs(model):
    """Samples have one row. Checks have other sizes, more rows, and padding."""
    config, main = model.config, model.main_input_name
    if main == "input_ids":
        takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
        calls = [_tokens(rows, length, takes_mask) for rows, length in ((1, 9), (1, 14), (1, 5), (3, 23), (2, 70))]
    elif main == "pixel_values":
        side = getattr(config, "image_size", None) or 64
        side, channels = side if isinstance(side, int) else side[0], getattr(config, "num_channels", 3)
        sizes = ((1, side, side), (1, side + 32, side + 64), (3, side, side), (2, side + 64, side + 32), (1, 131, 107))
        calls = [{main: torch.randn(rows, channels, *size)} for rows, *size in sizes]
    else:
        sizes = ((1, 4000), (1, 5600), (3, 4000), (2, 9001), (1, 2500))
        calls = [{main: torch.randn(size)} for size in sizes]
    return calls[:2], calls[2:]


def _tokens(rows, length, takes_mask):
    ids = torch.randint(4, VOCABULARY, (rows, length))
    mask = (torch.arange(length) < length - 2 * torch.arange(rows)[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask} if takes_mask else {"input_ids": ids}


def answer(model, inputs):
    """The first output of the model's own call. For an encoder-decoder model, the tokens that it generates."""
    model = copy.deepcopy(model)  # Some adapt for good to the sizes that they meet.
    with torch.no_grad():
        if model.config.is_encoder_decoder and model.can_generate():
            return model.generate(**inputs, max_new_tokens=6, do_sample=False, num_beams=1).numpy()
        outputs = model(**inputs)
    return outputs.get("logits", outputs[0]).numpy()


def _takes(model, inputs):
    try:
        return bool(torch.as_tensor(answer(model, inputs)).isfinite().all())
    except Exception:
        return False
