"""The runtimes that specialize in generation, each in an environment and a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from peers import environment

CONTENDERS = Path(__file__).parent / "contenders"
_CTRANSLATE = "ctranslate", ["ctranslate2==4.9.4", "faster-whisper==1.2.1", "transformers"]
_OPENVINO = (
    "optimum_intel",
    # With a later transformers, it refuses to export SmolVLM.
    ["optimum-intel[openvino,nncf]==2.2.0", "openvino-genai==2026.4.1.0", "transformers==4.57.6", "datasets"],
)
PACKAGES = {
    "llama.cpp": ("llama", ["llama-cpp-python==0.3.38", "transformers", "sentencepiece", "protobuf"]),
    "onnxruntime-genai": ("ort_genai", ["onnxruntime-genai==0.18.0", "transformers", "onnx", "onnx-ir"]),
    "openvino-genai": _OPENVINO,
    "optimum-intel": _OPENVINO,
    "CTranslate2": _CTRANSLATE,
    "faster-whisper": _CTRANSLATE,
}


class Contender:
    def __init__(self, script, kind, precision, source, folder, work, threads):
        self.name, python = f"{kind} {precision}", sys.executable
        if kind in PACKAGES:
            python = environment(work / "environments" / PACKAGES[kind][0], PACKAGES[kind][1])
        self.target = folder / f"{kind}-{precision}".replace(".", "-")
        command = [python, CONTENDERS / script, kind, precision, source, self.target, str(threads)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"CI": "true"}}
        with self.target.with_suffix(".log").open("w") as log:
            self._process = subprocess.Popen(command, stderr=log, text=True, **pipes)

    def ask(self, method, *arguments):
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self.name} failed. See {self.target.with_suffix('.log')}")
        return json.loads(line)

    def close(self):
        self._process.kill()
        self._process.wait()


def alternating(contenders, rounds, method, *arguments):
    """Each one's answers."""
    answers = {each.name: [] for each in contenders}
    for number in range(rounds):
        for each in contenders[:: -1 if number % 2 else 1]:
            answers[each.name].append(each.ask(method, *arguments))
    return answers


def downloaded(hub):
    from huggingface_hub import snapshot_download

    return snapshot_download(hub, allow_patterns=["*.json", "model.safetensors", "*.txt", "*.jinja"])
