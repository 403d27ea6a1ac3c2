"""Whisper against faster-whisper and openvino-genai on short clips, and against transformers on long recordings.

python benchmarks/recordings.py DATA [--models NAME ...] [--work DIR]

espeak-ng reads the long recordings aloud. What is already in DIR is not built again.
"""

import argparse
import contextlib
import csv
import subprocess
from pathlib import Path

import modelport  # isort: skip - switches telemetry off
import numpy as np
import soundfile
import torch
import transformers
from specialists import Contender, alternating, downloaded

from modelport.build.verify.metrics import count_word_errors
from modelport.runtime.media.audio import read_audio
from modelport.runtime.system.cpu import default_threads, this_cpu

RATE, ROUNDS = 16000, 3
KINDS = [("modelport", "int8"), ("faster-whisper", "int8"), ("openvino-genai", "int8"), ("openvino-genai", "fp32")]


def source_of(folder):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def transcribe(audio):
        is_long = len(audio) > 30 * RATE
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = processor(audio, sampling_rate=RATE, return_tensors="pt", **whole)
        tokens = model.generate(**features, language="en", return_timestamps=is_long)
        return processor.decode(tokens[0], skip_special_tokens=True)

    return transcribe


def compare_clips(contenders, source, clips, folder):
    with (clips / "metadata.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    paths = [str(folder / f"{row['file_name']}.npy") for row in rows]
    for row, path in zip(rows, paths, strict=True):
        np.save(path, read_audio(clips / row["file_name"], RATE))

    def errors(texts):
        return sum(count_word_errors(row["transcription"], text)[0] for row, text in zip(rows, texts, strict=True))

    print("| | Seconds a clip | Word errors |\n|---|---|---|")
    print(f"| transformers | | {errors(source(np.load(path)) for path in paths):.0f} |")
    seconds = []
    for name, answers in alternating(contenders, ROUNDS, "timed", paths).items():
        seconds.append(min(answer[0] for answer in answers))
        print(f"| {name} | {seconds[-1]:.3f} | {errors(answers[0][1]):.0f} |")
    print(f"Over the fastest peer: {min(seconds[1:]) / seconds[0]:.2f}×")


def read_aloud(data, work):
    """Recordings of one and of ten minutes."""
    paths = [work / f"{minutes}-minutes.wav" for minutes in (1, 10)]
    if not paths[-1].exists():
        with (data / "sst2" / "dev.tsv").open(newline="") as file:
            sentences = [row["sentence"] for row in csv.DictReader(file, delimiter="\t")][:130]
        subprocess.run(["espeak-ng", "-s", "150", "-w", paths[0]], input=" ".join(sentences), text=True, check=True)
        audio = read_audio(paths[0], RATE)
        for path, minutes in zip(paths, (1, 10), strict=True):
            soundfile.write(path, audio[: minutes * 60 * RATE], RATE)
    return paths


def compare_long(ours, source, paths):
    (short, _, before), (long, texts, after) = (ours.ask("timed", [str(path)]) for path in paths)
    print(f"One minute takes {short:.1f} s and ten {long:.1f} s: {long / short:.1f}×")
    print(f"The process has held {before:.0f} MB after the one, and {after:.0f} MB after the ten")
    exact, audio = modelport.load(ours.target, "onnx-fp32"), read_audio(paths[1], RATE)
    # How much of a difference is chance: a 16-bit file is itself only this precise.
    dithered = audio + np.random.default_rng(0).normal(0, 2**-15, len(audio)).astype(np.float32)
    wanted, (plain, noisy) = (
        source(audio),
        (each["text"] for each in exact.predict([audio, dithered], language="en", vad_filter=False)),
    )
    for name, text in {ours.name: texts[0], "The exact artifact": plain, "With one bit of noise, it": noisy}.items():
        wrong, words = count_word_errors(wanted, text)
        print(f"{name} differs from transformers in {wrong:.0f} of {words:.0f} words: {wrong / words:.1%}")


def main(arguments):
    threads, work, clips = default_threads(), arguments.work.resolve(), arguments.data / "speech"
    torch.set_num_threads(threads)
    for hub in arguments.models:
        (folder := work / Path(hub).name).mkdir(parents=True, exist_ok=True)
        if not (folder / "modelport-int8").exists():
            modelport.optimize(f"hf:{hub}", clips, folder / "modelport-int8")
        print(f"\n{hub} on {this_cpu()}, {threads} threads")
        with contextlib.ExitStack() as stack:
            contenders, source = [], source_of(downloaded(hub))
            for kind in KINDS:
                started = Contender("transcribers.py", *kind, downloaded(hub), folder, work, threads)
                contenders.append(stack.enter_context(contextlib.closing(started)))
            compare_clips(contenders, source, clips, folder)
            compare_long(contenders[0], source, read_aloud(arguments.data, work))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with speech/ and sst2/")
    parser.add_argument("--models", nargs="+", default=["openai/whisper-tiny", "openai/whisper-base"])
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"))
    transformers.logging.set_verbosity_error()
    main(parser.parse_args())
