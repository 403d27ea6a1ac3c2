"""Optimum Intel for OpenVINO: fp32, int8 weights, and calibrated int8."""

import nncf
import openvino
from common import Builder
from optimum.exporters.openvino import main_export
from optimum.intel import OVConfig, OVQuantizationConfig, OVWeightQuantizationConfig
from optimum.intel.openvino.quantization import _full_quantization, _weight_only_quantization

builder = Builder()
subject, out = builder.subject, builder.out
exported = out / "fp32" / ("openvino_encoder_model.xml" if subject["entry"] else "openvino_model.xml")
with builder.variant("fp32") as built:
    if subject["hub"]:
        main_export(
            subject["hub"], out / "fp32", subject["task"], library_name="transformers", ov_config=OVConfig(dtype="fp32")
        )
    else:  # Optimum exports only Hugging Face models.
        openvino.save_model(openvino.convert_model(builder.plain), exported, compress_to_fp16=False)
    built(exported)

# These are what OVQuantizer runs on each part. Called directly, they take one part of a model, and our samples.
with builder.variant("int8 weights") as built:
    model = _weight_only_quantization(openvino.Core().read_model(exported), OVWeightQuantizationConfig(bits=8))
    openvino.save_model(model, out / "weights.xml", compress_to_fp16=False)
    built(out / "weights.xml")

for name in ("int8", "int8, NNCF's defaults") if subject["task"] in (None, "image-classification") else ("int8",):
    with builder.variant(name) as built:
        model = openvino.Core().read_model(exported)
        calls = builder.calibration([port.any_name for port in model.inputs])
        if name == "int8":
            config = OVQuantizationConfig(num_samples=len(calls), overflow_fix="enable")
            model = _full_quantization(model, config, nncf.Dataset(calls))
        else:  # Optimum's settings are meant for transformers.
            model = nncf.quantize(model, nncf.Dataset(calls), subset_size=len(calls))
        openvino.save_model(model, out / f"{name}.xml", compress_to_fp16=False)
        built(out / f"{name}.xml")
builder.finish()
