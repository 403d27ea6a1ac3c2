"""The five real models and the spectrogram classifier against Optimum, Olive and CTranslate2.

Each peer has an environment of its own.

python benchmarks/peers.py DATA [--models NAME ...]
"""

import subprocess
import sys

import speed
import subjects
from race import Tool

PEERS = {
    "Optimum ONNX": (
        "optimum_onnx.py",
        ["optimum-onnx[onnxruntime]==0.1.0", "datasets", "huggingface-hub<1", "pillow"],
    ),
    "Optimum Intel": ("optimum_intel.py", ["optimum-intel[openvino,nncf]==2.2.0", "datasets"]),
    "Olive": (
        "olive_cli.py",
        ["olive-ai==0.13.0", "requests", "opentelemetry-sdk==1.39.1", "onnxruntime", "transformers"],
    ),
    "CTranslate2": ("ctranslate.py", ["ctranslate2==4.9.4", "transformers"]),
}


def environment(folder, packages):
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists() or not set(packages) <= set(ready.read_text().split()):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "torch==2.13.0", *packages], check=True)
        # Nothing here needs it, and its wheel may be built for another torch.
        subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", "torchvision"], check=True)
        ready.write_text(" ".join(packages))
    return str(python)


if __name__ == "__main__":
    arguments = speed.parse_arguments(__doc__, (*subjects.FIVE, subjects.SPECTROGRAM))
    root = arguments.work.resolve() / "environments"
    tools = [
        Tool(name, script, environment(root / script[:-3], packages)) for name, (script, packages) in PEERS.items()
    ]
    speed.run(arguments, tools)
