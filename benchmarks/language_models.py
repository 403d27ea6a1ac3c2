"""A language model in int8 and int4, against llama.cpp, onnxruntime-genai, openvino-genai and CTranslate2.

LLAMA_CPP=SOURCES python benchmarks/language_models.py DATA [--model NAME] [--work DIR]

SOURCES is a folder with llama.cpp's convert_hf_to_gguf.py. Its Python package is compiled for this CPU when it is
installed. modelport is given no samples, so the text that everyone is judged on is new to it. What is already in DIR
is not built again.
"""

import argparse
import contextlib
import csv
from pathlib import Path

import modelport  # isort: skip - switches telemetry off
import numpy as np
import torch
import transformers
from specialists import Contender, alternating, downloaded

from modelport.runtime.system.cpu import default_threads, this_cpu

PROMPT, NEW_TOKENS, ROUNDS, TEXTS, TEXT_TOKENS = 128, 64, 9, 4, 512
CLASSES = {
    "int8": [("llama.cpp", "q8_0"), ("onnxruntime-genai", "int8"), ("openvino-genai", "int8"), ("CTranslate2", "int8")],
    "int4": [("llama.cpp", "q4_0"), ("onnxruntime-genai", "int4"), ("openvino-genai", "int4")],
}


def divergence(contender, texts, wanted, scratch):
    """The mean KL divergence from the source, and the share of positions with the source's top token."""
    found = []
    for text, expected in zip(texts, wanted, strict=True):
        contender.ask("scores", text, str(scratch))
        got = torch.from_numpy(np.load(scratch)).float().log_softmax(-1)
        found.append(
            [
                (expected.exp() * (expected - got)).sum(-1).mean(),
                (got.argmax(-1) == expected.argmax(-1)).double().mean(),
            ]
        )
    scratch.unlink()
    return np.mean(found, 0)


def compare(precision, contenders, ids, texts, wanted, folder):
    fidelity = {each.name: divergence(each, texts, wanted, folder / "scores.npy") for each in contenders}
    rounds = alternating(contenders, ROUNDS, "timed", ids[:PROMPT], NEW_TOKENS)
    # Other work on the machine only ever adds time.
    speeds = {name: np.array([PROMPT, 1]) / np.min(times, 0) for name, times in rounds.items()}
    print(f"\n| {precision} | Prefill | Decode | KL divergence | Same top token |\n|---|---|---|---|---|")
    for name, (prefill, decode) in speeds.items():
        print(f"| {name} | {prefill:.0f} | {decode:.0f} | {fidelity[name][0]:.4f} | {fidelity[name][1]:.1%} |")
    ours, *peers = speeds.values()
    print("Over the fastest peer: prefill {:.2f}×, decode {:.2f}×".format(*ours / np.max(peers, 0)))
    times = [[contenders[0].ask("timed", ids[: context - 16], 32)[1] for context in (200, 2000)] for _ in range(3)]
    short, long = 1000 * np.min(times, 0)
    print(f"A token takes {short:.1f} ms at 200 tokens of context, and {long:.1f} at 2,000: {long / short:.2f}×")


def main(arguments):
    threads, source, work = default_threads(), downloaded(arguments.model), arguments.work.resolve()
    (folder := work / Path(arguments.model).name).mkdir(parents=True, exist_ok=True)
    with (arguments.data / "sst2" / "dev.tsv").open(newline="") as file:
        prose = " ".join(row["sentence"].strip() for row in csv.DictReader(file, delimiter="\t"))
    ids = transformers.AutoTokenizer.from_pretrained(source)(prose)["input_ids"]
    texts = [ids[start : start + TEXT_TOKENS] for start in range(0, TEXTS * TEXT_TOKENS, TEXT_TOKENS)]
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        wanted = [model(torch.tensor([text])).logits[0].log_softmax(-1) for text in texts]
    print(f"{this_cpu()}, {threads} threads. Tokens a second, for {PROMPT} in and {NEW_TOKENS} out")
    for precision, peers in CLASSES.items():
        if not (bundle := folder / f"modelport-{precision}").exists():
            modelport.optimize(f"hf:{arguments.model}", None, bundle, precision=precision)
        with contextlib.ExitStack() as stack:
            contenders = []
            for kind in (("modelport", precision), *peers):
                started = Contender("generators.py", *kind, source, folder, work, threads)
                contenders.append(stack.enter_context(contextlib.closing(started)))
                started.ask("timed", ids[:PROMPT], 2)
            compare(precision, contenders, ids, texts, wanted, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with sst2/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"))
    transformers.logging.set_verbosity_error()
    main(parser.parse_args())
