"""Hold one vision-language model: `image_readers.py KIND PRECISION SOURCE TARGET THREADS`. A peer's TARGET is built.

Each kind gives `answer(path, question, count)`: the greedy text for an image file, and the tokens of its prompt.
"""

import requests_loop  # isort: skip

import base64
import os
import subprocess
import sys
import time
from pathlib import Path

kind, precision, source, target, threads = *sys.argv[1:4], Path(sys.argv[4]), int(sys.argv[5])


def chat(image, question):
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]


def ours():
    import modelport
    from modelport.runtime.model.load import open_predictor

    model = modelport.load(target, threads=threads)
    model.prompt_cache_mb = 0  # Every round has the same image.
    predictor = open_predictor(model)

    def answer(path, question, count):
        reply = predictor.reply(chat(path, question), {"max_new_tokens": count})
        return "".join(reply), reply.generation.state.start

    return answer


def by_generate(model):
    import torch
    import transformers
    from PIL import Image

    torch.set_num_threads(threads)
    processor = transformers.AutoProcessor.from_pretrained(source)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}

    def answer(path, question, count):
        inputs = processor.apply_chat_template(chat(Image.open(path), question), **options)
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)
        return processor.decode(tokens[0, length:], skip_special_tokens=True), length

    return answer


def in_transformers():
    import transformers

    return by_generate(transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=precision))


def exported_by_optimum():
    folder = target.with_name(f"openvino-{precision}")
    if not folder.exists():
        flags = ["-m", source, "--task", "image-text-to-text", "--weight-format", precision, folder]
        subprocess.run([Path(sys.executable).with_name("optimum-cli"), "export", "openvino", *flags], check=True)
    return folder


def optimum_intel():
    from optimum.intel import OVModelForVisualCausalLM

    settings = {"INFERENCE_NUM_THREADS": threads}
    return by_generate(OVModelForVisualCausalLM.from_pretrained(exported_by_optimum(), ov_config=settings))


def openvino_genai():
    import numpy as np
    import openvino
    import openvino_genai
    from PIL import Image

    pipeline = openvino_genai.VLMPipeline(exported_by_optimum(), "CPU", INFERENCE_NUM_THREADS=threads)

    def answer(path, question, count):
        image = openvino.Tensor(np.array(Image.open(path).convert("RGB"))[None])
        result = pipeline.generate(question, images=[image], max_new_tokens=count)
        return result.texts[0], result.perf_metrics.get_num_input_tokens()

    return answer


def llama_cpp():
    import llama_cpp
    from llama_cpp.llama_chat_format import MTMDChatHandler

    encoder = target.with_name(f"mmproj-{target.name}")
    for file, flags in ((target, []), (encoder, ["--mmproj"])):
        if not file.exists():
            converter = Path(os.environ["LLAMA_CPP"]) / "convert_hf_to_gguf.py"
            subprocess.run(
                [sys.executable, converter, source, "--outtype", precision, "--outfile", file, *flags], check=True
            )
    options = {"n_ctx": 4096, "n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
    model = llama_cpp.Llama(str(target), chat_handler=MTMDChatHandler(str(encoder), False, False), **options)

    def answer(path, question, count):
        url = f"data:image/jpeg;base64,{base64.b64encode(Path(path).read_bytes()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
        reply = model.create_chat_completion([{"role": "user", "content": parts}], temperature=0, max_tokens=count)
        return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]

    return answer


def timed(path, question, count):
    started = time.perf_counter()
    text, tokens = answer(path, question, count)
    return time.perf_counter() - started, text, tokens


KINDS = {
    "modelport": ours,
    "transformers": in_transformers,
    "optimum-intel": optimum_intel,
    "openvino-genai": openvino_genai,
    "llama.cpp": llama_cpp,
}
answer = KINDS[kind]()
requests_loop.answer(timed=timed)
