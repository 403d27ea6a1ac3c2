"""Word errors of wav2vec2 out of `optimize`, beside those of transformers itself.

python benchmarks/transcripts.py DATA [--work DIR]

A bundle that is already in DIR, as wav2vec2/bundle, is used as it is.
"""

import argparse
import csv
import functools
from pathlib import Path

import modelport  # isort: skip - switches telemetry off
import soundfile
import torch
import transformers
from rounds import best_ms

from modelport.build.verify.metrics import count_word_errors
from modelport.runtime.system.cpu import default_threads, this_cpu

MODEL = "facebook/wav2vec2-base-960h"


@torch.no_grad()
def tokens_of(model, inputs):
    return model(**inputs)["logits"].argmax(-1)[0]


def compare(hub, clips, bundle):
    if not bundle.exists():
        modelport.optimize(f"hf:{hub}", clips, bundle)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(hub).architectures[0])
    source, processor = kind.from_pretrained(hub).eval(), transformers.AutoProcessor.from_pretrained(hub)
    ours = modelport.load(bundle)
    models, errors, words = {"transformers": source, ours.artifact: ours}, {}, 0
    with (clips / "metadata.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        audio, rate = soundfile.read(clips / row["file_name"], dtype="float32")
        inputs = dict(processor(audio, sampling_rate=rate, return_tensors="pt"))
        calls = {name: functools.partial(tokens_of, model, inputs) for name, model in models.items()}
        for name, call in calls.items():
            wrong, length = count_word_errors(row["transcription"], processor.decode(call()))
            errors[name] = errors.get(name, 0) + wrong
        words += length
    for name, time in best_ms(calls, 5).items():
        print(f"{hub}, {name}: {errors[name]:.0f} errors in {words:.0f} words; {time:.0f} ms for the last clip")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with speech/")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"))
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(default_threads())
    print(f"{this_cpu()}, {default_threads()} threads")
    compare(MODEL, arguments.data / "speech", arguments.work / "wav2vec2" / "bundle")
