"""Hold one language model: `generators.py KIND PRECISION SOURCE TARGET THREADS`. A peer's TARGET is built if need be.

Each kind gives `tokens(prompt, count, note)`, which calls `note` as each greedy token arrives, and `scores(text)`.
"""

import requests_loop  # isort: skip

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

kind, precision, source, target, threads = *sys.argv[1:4], Path(sys.argv[4]), int(sys.argv[5])
CONTEXT = 2304


def build(*command):
    if not target.exists():
        subprocess.run(command, check=True)


def program(name):
    return Path(sys.executable).with_name(name)


def ours():
    import modelport

    model = modelport.load(target, threads=threads)

    def tokens(prompt, count, note):
        for _ in model.generate(input_ids=[prompt], max_new_tokens=count, min_new_tokens=count, stream=True):
            note()

    return tokens, lambda text: model(input_ids=[text], attention_mask=[[1] * len(text)])["logits"][0]


def llama_cpp():
    import llama_cpp

    if not target.exists():
        whole = target.with_suffix(".f32")
        converter = Path(os.environ["LLAMA_CPP"]) / "convert_hf_to_gguf.py"
        build(sys.executable, converter, source, "--outtype", "f32", "--outfile", whole)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{precision.upper()}")
        assert llama_cpp.llama_model_quantize(bytes(whole), bytes(target), settings) == 0
        whole.unlink()
    options = {"n_ctx": CONTEXT, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    model = llama_cpp.Llama(str(target), **options)

    def tokens(prompt, count, note):
        """Without the wrapper's sampler, which takes longer than an argmax."""
        model.reset()
        for _ in range(count):
            model.eval(prompt)
            last = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            prompt = [int(last.argmax())]
            note()

    def scores(text):
        whole = llama_cpp.Llama(str(target), logits_all=True, **options | {"n_ctx": len(text)})
        whole.eval(text)
        return whole.scores[: len(text)].copy()

    return tokens, scores


def onnxruntime_genai():
    flags = ["-i", source, "-o", target, "-c", target.with_suffix(".cache"), "-p", precision, "-e", "cpu"]
    build(sys.executable, "-m", "onnxruntime_genai.models.builder", *flags, "--extra_options", "hf_token=false")
    import onnxruntime_genai as genai

    config = genai.Config(str(target))
    config.overlay(f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {threads}}}}}}}}}')
    model = genai.Model(config)

    def started(prompt, count):
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=len(prompt) + count, min_length=len(prompt) + count, do_sample=False)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        return generator

    def tokens(prompt, count, note):
        generator = started(prompt, count)
        for _ in range(count):
            generator.generate_next_token()
            note()

    return tokens, lambda text: started(text, 1).get_output("logits")[0]


def openvino_genai():
    flags = ["-m", source, "--task", "text-generation-with-past", "--weight-format", precision]
    # Its usual groups of 128 do not divide every model's width.
    build(program("optimum-cli"), "export", "openvino", *flags, *["--group-size", "64"] * (precision == "int4"), target)
    import openvino
    import openvino_genai as genai

    pipeline = genai.LLMPipeline(target, "CPU", INFERENCE_NUM_THREADS=threads, ATTENTION_BACKEND="SDPA")

    def tokens(prompt, count, note):
        class Noting(genai.StreamerBase):
            def write(self, token):
                note()
                return genai.StreamingStatus.RUNNING

            def end(self):
                pass

        settings = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        pipeline.generate(openvino.Tensor(np.array([prompt])), settings, Noting())

    def scores(text):
        ids, model = np.array([text]), openvino.compile_model(target / "openvino_model.xml", "CPU")
        more = {"attention_mask": np.ones_like(ids), "position_ids": np.arange(len(text))[None]}
        return model({"input_ids": ids, "beam_idx": np.zeros(1, np.int32)} | more)[0][0]

    return tokens, scores


def ctranslate2():
    build(program("ct2-transformers-converter"), "--model", source, "--output_dir", target)
    import ctranslate2
    import tokenizers

    model = ctranslate2.Generator(str(target), compute_type=precision, intra_threads=threads)
    names = tokenizers.Tokenizer.from_file(f"{source}/tokenizer.json")

    def tokens(prompt, count, note):
        limits = {"max_length": count, "min_length": count, "include_prompt_in_result": False}
        model.generate_batch([list(map(names.id_to_token, prompt))], callback=lambda step: note(), **limits)

    return tokens, lambda text: np.array(model.forward_batch([text]))[0]


def timed(prompt, count):
    """The seconds to the first token, and for each later one."""
    times = [time.perf_counter()]
    tokens(prompt, count, lambda: times.append(time.perf_counter()))
    assert len(times) == count + 1, len(times)
    return times[1] - times[0], (times[-1] - times[1]) / (count - 1)


KINDS = {
    "modelport": ours,
    "llama.cpp": llama_cpp,
    "onnxruntime-genai": onnxruntime_genai,
    "openvino-genai": openvino_genai,
    "CTranslate2": ctranslate2,
}
tokens, scores = KINDS[kind]()
requests_loop.answer(timed=timed, scores=lambda text, path: np.save(path, scores(text)))
