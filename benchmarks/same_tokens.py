"""Whether the exact artifacts of real models write transformers' own tokens, greedily and with beams.

python benchmarks/same_tokens.py DATA [--models NAME ...] [--work DIR]

A bundle that is already in DIR is used as it is.
"""

import argparse
import csv
from pathlib import Path

import modelport  # isort: skip - switches telemetry off
import torch
import transformers

from modelport.runtime.media.audio import read_audio

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "facebook/bart-large-cnn",
    "openai/whisper-tiny",
]
ROWS, NEW_TOKENS, RATE = 3, 32, 16000


def inputs_for(hub, config, data):
    """One padded batch."""
    if hasattr(config, "num_mel_bins"):
        clips = [read_audio(path, RATE) for path in sorted((data / "speech").glob("*.wav"))[-ROWS:]]
        return transformers.AutoFeatureExtractor.from_pretrained(hub)(clips, sampling_rate=RATE, return_tensors="pt")
    with (data / "sst2" / "dev.tsv").open(newline="") as file:
        texts = [row["sentence"].strip(" .") for row in csv.DictReader(file, delimiter="\t")][:ROWS]
    side = "right" if config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt")


def compare(hub, data, bundle):
    if not bundle.exists():
        modelport.export(f"hf:{hub}", None, bundle)
    config, ours = transformers.AutoConfig.from_pretrained(hub), modelport.load(bundle, "onnx-fp32")
    source = getattr(transformers, config.architectures[0]).from_pretrained(hub, dtype=torch.float32)
    source.generation_config.max_length = None
    inputs = dict(inputs_for(hub, config, data))
    for beams in (1, 4):
        options = {"max_new_tokens": NEW_TOKENS, "num_beams": beams, "do_sample": False}
        wanted = source.generate(**inputs, **options, return_dict_in_generate=True).sequences.tolist()
        got = ours.generate(**inputs, **options).tolist()
        same = sum(theirs == row for theirs, row in zip(wanted, got, strict=True))
        print(f"{hub}, {beams} beams: {same} of {ROWS} rows are the same, in {len(wanted[0])} tokens", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with speech/ and sst2/")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"))
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for hub in arguments.models:
        compare(hub, arguments.data, arguments.work / Path(hub).name / "modelport-fp32")
