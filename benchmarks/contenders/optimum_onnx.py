"""Optimum for ONNX Runtime: its export, its graph optimizer, and its dynamic and calibrated int8."""

import shutil
from pathlib import Path

import onnx
from common import Builder
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import ORTOptimizer, ORTQuantizer
from optimum.onnxruntime.configuration import AutoCalibrationConfig, AutoOptimizationConfig, AutoQuantizationConfig

builder = Builder()
subject, out = builder.subject, builder.out
name = "encoder_model.onnx" if subject["entry"] else "model.onnx"
floats = {}
with builder.variant("fp32") as built:
    if subject["hub"]:
        main_export(subject["hub"], out / "fp32", subject["task"], library_name="transformers", do_validation=False)
    else:  # Optimum exports only Hugging Face models, but quantizes any ONNX file.
        (out / "fp32").mkdir(exist_ok=True)
        shutil.copyfile(builder.plain, out / "fp32" / name)
    floats["fp32"] = out / "fp32" / name
    built(floats["fp32"])

with builder.variant("O3") as built:
    ORTOptimizer.from_pretrained(out / "fp32", [name]).optimize(AutoOptimizationConfig.O3(), out / "O3", file_suffix="")
    built(out / "O3" / name)
    # Without this, quantizing the fused graph crashes.
    onnx.save(SymbolicShapeInference.infer_shapes(onnx.load(out / "O3" / name), auto_merge=True), out / "O3" / name)
    floats["O3"] = out / "O3" / name

has_vnni = "vnni" in Path("/proc/cpuinfo").read_text()
for_cpu = AutoQuantizationConfig.avx512_vnni if has_vnni else AutoQuantizationConfig.avx2
# avx512 is the preset with signed weights, which are faster; without VNNI they have to be 7-bit.
signed = {} if has_vnni else {"reduce_range": True}
fast = AutoQuantizationConfig.avx512_vnni if has_vnni else AutoQuantizationConfig.avx512
products = {"operators_to_quantize": ["MatMul", "Attention"], "per_channel": True}
is_convolutional = (
    "fp32" in floats and sum(node.op_type == "Conv" for node in onnx.load(floats["fp32"]).graph.node) > 10
)
if not is_convolutional:
    for base, path in floats.items():
        for label, config in (("int8", for_cpu(False, **products)), ("int8 signed", fast(False, **products, **signed))):
            with builder.variant(f"{base} {label}") as built:
                folder = out / f"{base} {label}"
                ORTQuantizer.from_pretrained(path.parent, name).quantize(config, folder, file_suffix="")
                built(folder / name)
else:
    with builder.variant("static int8") as built:
        import datasets

        quantizer = ORTQuantizer.from_pretrained(out / "fp32", name)
        calls = builder.calibration()[:64]
        dataset = datasets.Dataset.from_dict({key: [call[key][0] for call in calls] for key in calls[0]})
        config = fast(
            True, per_channel=True, operators_to_quantize=["Conv", "Gemm", "Add", "Relu", "MaxPool"], **signed
        )
        ranges = quantizer.fit(
            dataset.with_format("numpy"),
            AutoCalibrationConfig.minmax(dataset),
            out / "augmented.onnx",
            config.operators_to_quantize,
        )
        quantizer.quantize(config, out / "static", "", ranges)
        built(out / "static" / name)
builder.finish()
