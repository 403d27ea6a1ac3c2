"""Hold one Whisper: `transcribers.py KIND PRECISION SOURCE TARGET THREADS`. A peer's TARGET is built if need be.

Each decodes greedily, is told the language, and computes its own features.
"""

import requests_loop  # isort: skip


import subprocess
import sys
import time
from pathlib import Path

import numpy as np

kind, precision, source, target, threads = *sys.argv[1:4], Path(sys.argv[4]), int(sys.argv[5])


def build(name, *flags):
    if not target.exists():
        subprocess.run([Path(sys.executable).with_name(name), *flags], check=True)


def ours():
    import modelport

    model = modelport.load(target, threads=threads)
    return lambda audio: model.predict(audio, language="en", vad_filter=False)["text"]


def faster_whisper():
    flags = ["--model", source, "--output_dir", target, "--copy_files", "tokenizer.json", "preprocessor_config.json"]
    build("ct2-transformers-converter", *flags)
    from faster_whisper import WhisperModel

    model = WhisperModel(str(target), "cpu", compute_type=precision, cpu_threads=threads)
    options = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
    return lambda audio: "".join(segment.text for segment in model.transcribe(audio, **options)[0])


def openvino_genai():
    flags = ["-m", source, "--task", "automatic-speech-recognition-with-past", "--weight-format", precision]
    build("optimum-cli", "export", "openvino", *flags, target)
    import openvino_genai as genai

    pipeline = genai.WhisperPipeline(target, "CPU", INFERENCE_NUM_THREADS=threads)
    return lambda audio: pipeline.generate(audio, language="<|en|>", task="transcribe").texts[0]


def peak_megabytes():
    """Not from getrusage, which counts what the parent held before it started this process."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3


def timed(paths):
    """The seconds for each recording, the transcripts, and the most megabytes that the process has held."""
    clips = [np.load(path) if path.endswith(".npy") else path for path in paths]
    started = time.perf_counter()
    texts = [transcribe(audio) for audio in clips]
    return (time.perf_counter() - started) / len(paths), texts, peak_megabytes()


transcribe = {"modelport": ours, "faster-whisper": faster_whisper, "openvino-genai": openvino_genai}[kind]()
requests_loop.answer(timed=timed)
