"""Vision-language models with random weights, each saved with its family's own processor."""

import tokenizers
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.runtime.tasks.tiny_models import saved

TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SQUARE = {"height": 32, "width": 32}
NORMAL = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = LAYERS | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
CLIP, SIGLIP = (VISION | {"model_type": f"{name}_vision_model"} for name in ("clip", "siglip"))
FAMILIES = {}


def family(make):
    FAMILIES[make.__name__] = make
    return make


def tokenizer(*more, **named):
    """Of single bytes. It begins each text with <s>."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = ["<pad>", "<s>", "</s>", *alphabet]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, extra_special_tokens={"image_token": "<image>"} | named, padding_side="left", **special
    )
    made.add_tokens(["<turn>", *more], special_tokens=True)
    return made


def config(kind, processor, vision, text="llama", token=None, text_settings=None, **settings):
    words = processor.tokenizer
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": len(words)}
    sizes = {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 1024, "initializer_range": 0.2}
    text_config = LAYERS | ids | sizes | {"model_type": text} | (text_settings or {})
    made = AutoConfig.for_model(kind, vision_config=dict(vision), text_config=text_config, **settings)
    made.image_token_id = words.convert_tokens_to_ids(token or words.image_token)
    return made, processor


def template(marker="<image>"):
    return {"chat_template": TEMPLATE.replace("MARKER", marker)}


def clip_processor(kind, images):
    counts = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return kind(images, tokenizer(), **counts, **template())


@family
def llava():
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    return config("llava", clip_processor(transformers.LlavaProcessor, images), CLIP)


@family
def llava_next():
    grids = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]
    images = transformers.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE, image_grid_pinpoints=grids)
    processor = clip_processor(transformers.LlavaNextProcessor, images)
    return config("llava_next", processor, CLIP, "mistral", None, {"sliding_window": None}, image_grid_pinpoints=grids)


@family
def idefics3():
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(images, tokenizer("<global-img>"), image_seq_len=4, **template())
    return config("idefics3", processor, VISION, scale_factor=2, pad_token_id=0)


@family
def aya_vision():
    images = transformers.GotOcr2ImageProcessor(size=SQUARE, crop_to_patches=True, max_patches=6)
    words = tokenizer("<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>", "<|IMG_LINE_BREAK|>")
    processor = transformers.AyaVisionProcessor(images, words, 8, 32, downsample_factor=2, **template())
    settings = {"downsample_factor": 2, "alignment_intermediate_size": 32}
    return config("aya_vision", processor, SIGLIP, "cohere2", "<|IMG_PATCH|>", **settings)


def save(name, folder):
    made, processor = FAMILIES[name]()
    return saved(folder, AutoModelForImageTextToText.from_config, made, processor)
