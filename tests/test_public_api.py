import inspect
import os
import subprocess
import sys

import modelport
from modelport.build.api import Options


def python(code, **env):
    clean = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key and key != "NNCF_CI"}
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, env=clean | env
    ).stdout


def test_the_public_names_are_these():
    names = [
        "InputError",
        "LatencyPredictor",
        "Model",
        "ModelportError",
        "Report",
        "VerificationError",
        "export",
        "load",
        "optimize",
    ]
    assert modelport.__all__ == names
    assert all(callable(getattr(modelport, name)) for name in names)


def test_the_arguments_are_these():
    assert list(inspect.signature(modelport.load).parameters) == ["path", "artifact", "threads", "device"]
    assert list(inspect.signature(modelport.export).parameters) == ["model", "samples", "output", "to", "options"]
    assert list(inspect.signature(modelport.optimize).parameters)[3:5] == ["to", "objective"]
    assert set(Options.__annotations__) == {
        *("precision", "threads", "budget", "opset", "force", "entry", "dynamic", "static", "params", "sample_rate"),
        *("text_column", "label_column", "rtol", "atol", "min_snr", "min_agreement", "max_drop", "scores", "exact"),
        *("allow_untaken_branches", "embed_samples", "python", "verbose", "progress", "max_batch_size", "workspace"),
        *("state", "chunk_seconds", "synthetic", "check", "valid_targets", "optimize_out_type", "thorough"),
        *("task", "tokenizer", "max_kl", "target", "embed_holdout", "keep_parameters", "like", "with_kernels"),
        "device",
    }


def test_the_command_imports_nothing_heavy_to_start():
    heavy = "{'numpy', 'torch', 'onnx', 'onnxruntime', 'pydantic'}"
    assert python(f"import sys, modelport.cli; print({heavy} & set(sys.modules))") == "set()\n"


def test_telemetry_is_off_unless_the_user_chose():
    code = "import os, modelport; print(os.environ['ORT_DISABLE_TELEMETRY'], os.environ['OPENVINO_TELEMETRY_OPTOUT'])"
    assert python(code) == "1 1\n"
    assert python(code, ORT_DISABLE_TELEMETRY="0") == "0 1\n"
