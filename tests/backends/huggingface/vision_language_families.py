"""Vision-language models with random weights, each saved with its family's own processor."""

import tokenizers
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.runtime.tasks.tiny_models import saved

TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n"
    "{% if message.content is string and message.role != 'assistant' %}> {{ message.content }}{% endif %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SQUARE = {"height": 32, "width": 32}
NORMAL = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = LAYERS | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
CLIP, SIGLIP = (VISION | {"model_type": f"{name}_vision_model"} for name in ("clip", "siglip"))
FAMILIES = {}
# Their own processors need it.
WITH_TORCHVISION = ["internvl", "smolvlm", "pixtral", "mistral3", "llava_onevision", "glm4v", "qwen2_vl"]
AREA = {"size": {"shortest_edge": 16 * 16, "longest_edge": 80 * 80}, "patch_size": 4}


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
    images = transformers.LlavaNextImageProcessor(
        size={"shortest_edge": 32}, crop_size=SQUARE, image_grid_pinpoints=grids
    )
    processor = clip_processor(transformers.LlavaNextProcessor, images)
    return config("llava_next", processor, CLIP, "mistral", None, {"sliding_window": None}, image_grid_pinpoints=grids)


@family
def idefics3(**settings):
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    images = transformers.Idefics3ImageProcessor(**sizes, **settings)
    processor = transformers.Idefics3Processor(images, tokenizer("<global-img>"), image_seq_len=4, **template())
    return config("idefics3", processor, VISION, scale_factor=2, pad_token_id=0)


@family
def idefics3_without_tiles():
    return idefics3(do_image_splitting=False)


@family
def aya_vision():
    images = transformers.GotOcr2ImageProcessor(size=SQUARE, crop_to_patches=True, max_patches=6)
    words = tokenizer("<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>", "<|IMG_LINE_BREAK|>")
    processor = transformers.AyaVisionProcessor(images, words, 8, 32, downsample_factor=2, **template())
    settings = {"downsample_factor": 2, "alignment_intermediate_size": 32}
    return config("aya_vision", processor, SIGLIP, "cohere2", "<|IMG_PATCH|>", **settings)


@family
def vipllava():
    images = transformers.LlavaImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE, do_pad=True)
    return config("vipllava", clip_processor(transformers.LlavaProcessor, images), CLIP, vision_feature_layer=[-2, 2])


@family
def deepseek_vl():
    images = transformers.DeepseekVLImageProcessor(size=SQUARE, min_size=4)
    processor = transformers.DeepseekVLProcessor(images, tokenizer(), num_image_tokens=16, **template())
    return config("deepseek_vl", processor, SIGLIP | {"vision_use_head": False})


@family
def janus():
    words = tokenizer(boi_token="<boi>", eoi_token="<eoi>")
    images = transformers.JanusImageProcessor(size=SQUARE, min_size=4, **NORMAL)
    processor = transformers.JanusProcessor(images, words, num_image_tokens=16, **template())
    sizes = {"embed_dim": 4, "num_embeddings": 8, "latent_channels": 4, "base_channels": 32, "channel_multiplier": [1]}
    vq = sizes | {"projection_dim": 32, "image_token_embed_dim": 32, "num_res_blocks": 1}
    return config("janus", processor, VISION | {"projection_dim": 32}, vq_config=vq)


@family
def got_ocr2():
    images = transformers.GotOcr2ImageProcessor(size={"height": 256, "width": 256})
    words = tokenizer("<|im_start|>", "<|im_end|>", "<img>", "</img>", "<imgpad>")
    sizes = {"image_size": 256, "patch_size": 4, "output_channels": 8, "mlp_dim": 32, "global_attn_indexes": []}
    return config("got_ocr2", transformers.GotOcr2Processor(images, words), VISION | sizes, "qwen2", "<imgpad>")


@family
def ovis2():
    marks = ["<IMG_START>", "<IMG_ATOM>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>", "<IMG_GRID>"]
    words = tokenizer(*marks)
    images = transformers.Ovis2ImageProcessor(size=SQUARE, max_patches=4, crop_to_patches=True)
    processor = transformers.Ovis2Processor(images, words, image_seq_length=16, **template())
    indicators = words.convert_tokens_to_ids([mark for mark in marks if mark != "<IMG_ATOM>"])
    settings = {"visual_indicator_token_ids": indicators, "hidden_size": 32, "vocab_size": len(words)}
    return config("ovis2", processor, VISION | {"vocab_size": 40}, "qwen2", "<IMG_ATOM>", **settings)


@family
def gemma3():
    words = tokenizer(boi_token="<boi>", eoi_token="<eoi>")
    images = transformers.Gemma3ImageProcessor(size=SQUARE)
    processor = transformers.Gemma3Processor(images, words, image_seq_length=4, **template("<boi>"))
    layers = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    return config("gemma3", processor, SIGLIP, "gemma3_text", None, layers, mm_tokens_per_image=4)


@family
def idefics2():
    images = transformers.Idefics2ImageProcessor(size={"shortest_edge": 16, "longest_edge": 32})
    words = tokenizer(image_boundary_token="<around>")
    processor = transformers.Idefics2Processor(images, words, image_seq_len=4, **template())
    resampler = {"hidden_size": 32, "resampler_n_latents": 4, "resampler_depth": 1, "resampler_n_heads": 4}
    return config("idefics2", processor, VISION, "mistral", None, {"sliding_window": None}, perceiver_config=resampler)


@family
def internvl():
    words = tokenizer(
        start_image_token="<img>", end_image_token="</img>", context_image_token="<ctx>", video_token="<v>"
    )
    images, videos = (
        transformers.GotOcr2ImageProcessor(size=SQUARE, max_patches=6),
        transformers.InternVLVideoProcessor(),
    )
    processor = transformers.InternVLProcessor(images, words, videos, image_seq_length=4, **template("<ctx>"))
    return config("internvl", processor, VISION, "qwen2", "<ctx>")


@family
def smolvlm():
    images = transformers.SmolVLMImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 32})
    words, videos = tokenizer("<global-img>", "<fake_token_around_image>"), transformers.SmolVLMVideoProcessor()
    processor = transformers.SmolVLMProcessor(images, words, videos, image_seq_len=4, **template())
    return config("smolvlm", processor, VISION, scale_factor=2, pad_token_id=0)


def patch_processor(name):
    """Without torchvision these families' processors lack their video part. PaddleOCR-VL's does the same for images."""
    words = tokenizer("<start>", "<end>", video_token="<video>")
    images, chat = transformers.Qwen2VLImageProcessor(**AREA), template("<start><image><end>")
    if not transformers.utils.is_torchvision_available():
        return transformers.PaddleOCRVLProcessor(images, words, **chat)
    return getattr(transformers, name)(images, words, transformers.Qwen2VLVideoProcessor(), **chat)


def mrope(**settings):
    sections = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    return {"rope_parameters": sections | settings}


PATCHES = {"depth": 3, "num_heads": 4, "patch_size": 4, "hidden_size": 32, "initializer_range": 0.2}
WIDTHS = {"intermediate_size": 48, "out_hidden_size": 32}


@family
def qwen2_vl():
    vision = PATCHES | {"embed_dim": 32}
    return config("qwen2_vl", patch_processor("Qwen2VLProcessor"), vision, "qwen2_vl_text", None, mrope())


@family
def qwen2_5_vl():
    vision = PATCHES | WIDTHS | {"window_size": 24, "fullatt_block_indexes": [1]}
    return config("qwen2_5_vl", patch_processor("Qwen2_5_VLProcessor"), vision, "qwen2_5_vl_text", None, mrope())


@family
def qwen3_vl():
    vision = PATCHES | WIDTHS | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]}
    text = mrope(mrope_interleaved=True) | {"num_hidden_layers": 3}
    return config("qwen3_vl", patch_processor("Qwen3VLProcessor"), vision, "qwen3_vl_text", None, text)


@family
def qwen3_vl_moe():
    """Only torch.export takes its experts, and that graph begins by measuring a KV cache."""
    vision = PATCHES | WIDTHS | {"depth": 1, "num_position_embeddings": 36, "deepstack_visual_indexes": [0]}
    experts = {"num_hidden_layers": 1, "moe_intermediate_size": 16, "num_experts_per_tok": 2, "num_local_experts": 3}
    text = mrope(mrope_interleaved=True) | experts
    return config("qwen3_vl_moe", patch_processor("Qwen3VLProcessor"), vision, "qwen3_vl_moe_text", None, text)


@family
def paddleocr_vl():
    processor = transformers.PaddleOCRVLProcessor(
        transformers.PaddleOCRVLImageProcessor(**AREA), tokenizer(), **template("<image><turn>")
    )
    return config("paddleocr_vl", processor, VISION | {"patch_size": 4}, "paddleocr_vl_text", None, mrope())


@family
def glm4v():
    words = tokenizer("<|begin_of_video|>", "<|end_of_video|>", video_token="<video>")
    images, videos = transformers.Glm4vImageProcessor(**AREA), transformers.Glm4vVideoProcessor()
    processor = transformers.Glm4vProcessor(images, words, videos, **template("<image><turn>"))
    return config("glm4v", processor, PATCHES | WIDTHS | {"image_size": 24}, "glm4v_text", None, mrope())


@family
def llava_onevision():
    grids = {"image_grid_pinpoints": [[32 * rows, 32 * columns] for rows in (1, 2, 3) for columns in (1, 2, 3)]}
    images, videos = (
        transformers.LlavaOnevisionImageProcessor(size=SQUARE, **grids),
        transformers.LlavaOnevisionVideoProcessor(),
    )
    most = {"vision_aspect_ratio": "anyres_max_4"}
    processor = transformers.LlavaOnevisionProcessor(
        images, tokenizer(video_token="<video>"), videos, 16, "full", **most, **template()
    )
    return config("llava_onevision", processor, SIGLIP | {"vision_use_head": False}, "qwen2", **grids, **most)


@family
def lighton_ocr():
    """Its images are stretched to whole patches, so that a token's may be left over."""
    images = transformers.PixtralImageProcessor(size={"longest_edge": 160}, patch_size={"height": 8, "width": 8})
    words = tokenizer(image_break_token="<break>", image_end_token="<end>")
    processor = transformers.LightOnOcrProcessor(images, words, 8, 2, **template())
    return config("lighton_ocr", processor, VISION | {"model_type": "pixtral", "image_size": 160}, "qwen3")


def pixtral_parts(merge):
    images = transformers.PixtralImageProcessor(size={"longest_edge": 96}, patch_size={"height": 8, "width": 8})
    words = tokenizer("[IMG_BREAK]", "[IMG_END]")
    processor = transformers.PixtralProcessor(images, words, 8, merge, image_token="<image>", **template())
    return processor, VISION | {"model_type": "pixtral", "image_size": 96}, "mistral", None, {"sliding_window": None}


@family
def pixtral():
    return config("llava", *pixtral_parts(1), vision_feature_layer=-1, vision_feature_select_strategy="full")


@family
def mistral3():
    return config("mistral3", *pixtral_parts(2))


def drawn(made):
    """Some families start a projector at zero, and then no image would matter."""
    model = AutoModelForImageTextToText.from_config(made)
    for weight in model.parameters():
        if weight.ndim > 1 and weight.std() < 0.01:
            weight.data.normal_(0, 0.2)
    return model


def save(name, folder):
    made, processor = FAMILIES[name]()
    return saved(folder, drawn, made, processor)
