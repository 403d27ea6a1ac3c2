"""An encoder-decoder model with a key-value cache, from its name to a transcript. It needs soundfile, and no torch.

modelport optimize hf:openai/whisper-tiny --samples CLIPS/ -o out/whisper
python examples/transcribe.py out/whisper CLIP.wav
"""

import sys

import soundfile
from transformers import AutoProcessor

import modelport

if __name__ == "__main__":
    model = modelport.load(sys.argv[1])
    processor = AutoProcessor.from_pretrained(model.assets["processor"])
    for path in sys.argv[2:]:
        audio, rate = soundfile.read(path, dtype="float32")
        tokens = model.generate(**processor(audio, sampling_rate=rate, return_tensors="np"))
        print(processor.decode(tokens[0], skip_special_tokens=True).strip())
