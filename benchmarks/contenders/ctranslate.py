"""CTranslate2, in fp32 and int8. It converts transformers only, and leaves a text classifier's head to its user."""

import json

import numpy as np
import transformers
from common import Builder
from ctranslate2.converters import TransformersConverter

builder = Builder()
subject = builder.subject
for name, quantization in (("fp32", "float32"), ("int8", "int8")):
    with builder.variant(name) as built:
        if subject["hub"] is None:
            raise ValueError("it is not a Hugging Face model")
        folder = builder.out / f"{name}.ct2"
        TransformersConverter(subject["hub"]).convert(str(folder), quantization=quantization, force=True)
        (folder / "subject.json").write_text(json.dumps(subject))
        if subject["task"] in ("text-classification", "token-classification"):
            kind = transformers.AutoConfig.from_pretrained(subject["hub"]).architectures[0]
            model = getattr(transformers, kind).from_pretrained(subject["hub"])
            head = {key: value.numpy() for key, value in model.state_dict().items() if "classifier" in key}
            np.savez(folder / "head.npz", **head)
        built(folder)
builder.finish()
