"""The time from an image file to a vision-language model's first token, in int8, beside its peers.

LLAMA_CPP=SOURCES python benchmarks/vision_language.py DATA [--model NAME] [--work DIR]

SOURCES is a folder with llama.cpp's convert_hf_to_gguf.py. What is already in DIR is not built again. The image that is
timed is none of modelport's samples. A peer that does not run the model is named, and left out.
"""

import argparse
import contextlib
import shutil
import tempfile
from pathlib import Path

import modelport  # isort: skip - switches telemetry off
from specialists import Contender, alternating, downloaded

from modelport.runtime.system.cpu import default_threads, this_cpu

QUESTION, ROUNDS, SHOWN_TOKENS, TARGET = "Describe this image.", 3, 16, 1.5
TARGETED = "transformers", "openvino-genai", "llama.cpp"
PEERS = [
    ("transformers", "float32"),
    ("transformers", "bfloat16"),
    ("openvino-genai", "int8"),
    ("optimum-intel", "int8"),
    ("llama.cpp", "q8_0"),
]


def main(arguments):
    threads, source, work = default_threads(), downloaded(arguments.model), arguments.work.resolve()
    (folder := work / Path(arguments.model).name).mkdir(parents=True, exist_ok=True)
    image, *others = sorted((arguments.data / "images").glob("*.jpg"))
    if not (bundle := folder / "modelport-int8").exists():
        with tempfile.TemporaryDirectory() as samples:
            for each in others:
                shutil.copy(each, samples)
            modelport.optimize(f"hf:{arguments.model}", samples, bundle, precision="int8")
    with contextlib.ExitStack() as stack:
        contenders, answers = [], {}
        for kind in (("modelport", "int8"), *PEERS):
            started = Contender("image_readers.py", *kind, source, folder, work, threads)
            stack.enter_context(contextlib.closing(started))
            try:
                answers[started.name] = started.ask("timed", str(image), QUESTION, SHOWN_TOKENS)[1:]
                contenders.append(started)
            except SystemExit as failure:
                if not contenders:
                    raise
                print(f"Not run: {failure}")
        rounds = alternating(contenders, ROUNDS, "timed", str(image), QUESTION, 1)
    seconds = {name: min(each[0] for each in timed) for name, timed in rounds.items()}
    print(f"{this_cpu()}, {threads} threads\n\n| | First token, s | Prompt tokens | Answer |\n|---|---|---|---|")
    for name, (text, tokens) in answers.items():
        print(f"| {name} | {seconds[name]:.2f} | {tokens} | {text.strip()!r} |")
    ours = seconds.pop(contenders[0].name)
    targeted = [time for name, time in seconds.items() if name.startswith(TARGETED)]
    print(f"\nOver the fastest of {', '.join(TARGETED)}: {min(targeted) / ours:.2f}× (target {TARGET})")
    print(f"Over the fastest of all: {min(seconds.values()) / ours:.2f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with images/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"))
    main(parser.parse_args())
