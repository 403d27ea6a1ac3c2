"""Olive's auto-opt in fp32 and int8, and its dynamic quantization pass."""

import json
import subprocess
import sys
from pathlib import Path

from common import Builder

builder = Builder()
subject, olive = builder.subject, Path(sys.executable).with_name("olive")
# Olive exports Hugging Face text models itself. For the others, and where that fails, it is given the plain export.
sources = [["-m", str(builder.plain)]]
if (
    subject["task"] in ("text-classification", "token-classification", "feature-extraction")
    and subject["data"] != "images"
):
    sources.insert(0, ["-m", subject["hub"], "-t", subject["task"], "--use_dynamo_exporter"])
for precision in ("fp32", "int8"):
    with builder.variant(precision) as built:
        folder = builder.out / f"model-{precision}"  # Olive would read "int8" as a path, if there were one.
        for source in sources:
            command = [olive, "auto-opt", *source, "--precision", precision]
            subprocess.run([*command, "-o", folder, "--disable_telemetry"], cwd=builder.out, check=False)
            if files := sorted(folder.rglob("*.onnx")):
                built(files[0])
                break
        else:
            raise RuntimeError("it wrote no model")
with builder.variant("dynamic int8") as built:
    quantize = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["MatMul", "Attention"]}
    workflow = {
        "input_model": {"type": "ONNXModel", "model_path": builder.variants["fp32"]["path"]},
        "passes": {"int8": {"type": "OnnxDynamicQuantization", "quant_preprocess": False, **quantize}},
        "output_dir": str(builder.out / "dynamic"),
    }
    (builder.out / "workflow.json").write_text(json.dumps(workflow))
    subprocess.run([olive, "run", "--config", "workflow.json", "--disable_telemetry"], cwd=builder.out, check=True)
    built(min((builder.out / "dynamic").rglob("*.onnx")))
builder.finish()
