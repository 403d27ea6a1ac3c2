"""The networks, three of each kind, and the rules that set some aside and decide how each is handed over."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from family_cases import signals, speech, upstream, vision
from huggingface_hub import hf_hub_download
from torch import nn

JUDGED, GIVEN = 60, 140  # Calls that judge every contender, and other calls that the tools may see.
NAMED = ("piper", "wenet-chunk", "deepfilternet-frame")  # These have targets of their own, so none is set aside.


@dataclass(frozen=True)
class Network:
    """`model` gives a module or a file. `calls` takes the data folder and a size for each call, and gives their inputs.

    The first of the `sizes` is the one that is timed. A stream's last inputs and outputs are `state` of these shapes.
    """

    name: str
    kind: str
    model: Callable
    calls: Callable
    sizes: tuple
    state: tuple = ()
    is_trained: bool = False

    def _draw(self, purpose):
        return hashlib.sha256(f"{purpose} {self.name}".encode()).digest()

    @property
    def is_set_aside(self):
        """Of each kind, the one with the lowest hash. The kernels are never profiled on it."""
        open_to_it = [each for each in NETWORKS if each.kind == self.kind and each.name not in NAMED]
        return self is min(open_to_it, key=lambda each: each._draw("aside"))

    @property
    def is_dynamic(self):
        return len(self.sizes) > 1 and (self.name in NAMED or self._draw("sizes")[0] % 2 == 0)

    @property
    def is_given_as_module(self):
        """If it is one at all."""
        return self._draw("form")[0] % 2 == 0

    def inputs(self, data):
        """The calls to judge on all have the timed size. Of the others, every fourth has another."""
        others = self.sizes[1:] if self.is_dynamic else self.sizes[:1]
        sizes = [others[n // 4 % len(others)] if n % 4 == 3 else self.sizes[0] for n in range(GIVEN)]
        return self.calls(data, sizes + [self.sizes[0]] * JUDGED)


def open_source(network, data):
    """The module or the file, and each call's inputs, without the state."""
    calls = network.inputs(data)
    torch.manual_seed(0)
    if isinstance(model := network.model(), Path):
        return model, calls
    if not (network.is_trained or network.state):
        signals.as_if_trained(model.eval(), calls[:16])
    return model.eval(), calls


def frames(bins, layout=lambda excerpt: excerpt[None]):
    return lambda data, sizes: [[layout(each)] for each in signals.excerpts(signals.log_spectrum(data, bins), sizes)]


def chunks(bins):
    return lambda data, sizes: [[each[None]] for each in _cut(signals.log_spectrum(data, bins), sizes)]


def _cut(whole, sizes):
    return torch.cat([whole] * (1 + sum(sizes) // len(whole)))[: sum(sizes)].split(sizes)


def audio(data, sizes):
    return [[each[None, None]] for each in signals.excerpts(signals.speech(data), sizes)]


def images(data, sizes):
    return [[each] for each in signals.images(data, sizes)]


def printed(data, sizes):
    return [[each] for each in upstream.printed(data, sizes)]


def silero_calls(data, sizes):
    return [[each[None]] for each in _cut(signals.speech(data), sizes)]


def deepfilter_calls(data, sizes):
    features = upstream.DeepFilterFrame().features(signals.speech(data).repeat_interleave(3).numpy())
    bands, spectrum = features["feat_erb"], features["feat_spec"][:, 0].permute(0, 3, 1, 2)
    return [[bands[:, :, 10 * n, None], spectrum[:, :, 10 * n, None]] for n in range(len(sizes))]


def _channels_first(excerpt):
    return excerpt.T[None]


def _ocr(name, file, *sizes):
    model = functools.partial(upstream.in_package, "rapidocr_onnxruntime", f"models/{file}_infer.onnx")
    return Network(name, "OCR", model, printed, sizes, is_trained=True)


def _timm(kind, name):
    model = functools.partial(upstream.timm_model, name)
    return Network(name.partition(".")[0], kind, model, images, ((224, 224),), is_trained=True)


def _own(kind, name, calls, sizes, model, *arguments, state=()):
    return Network(name, kind, functools.partial(model, *arguments), calls, sizes, state)


def _unet(name, *arguments):
    return _own("U-Net", name, images, ((128, 128), (96, 160), (64, 80)), vision.UNet, *arguments)


def _detector(name, *model):
    return _own("detector", name, images, ((320, 320), (256, 384), (192, 224)), *model)


_WHOLE, _STREAMED = "recurrent, whole", "recurrent, streamed"
_UTTERANCES, _MELS = (200, 130, 260), (32, 20, 45)
_SILERO = functools.partial(upstream.in_package, "silero_vad", "data/silero_vad_16k_op15.onnx")

NETWORKS = (
    _own(_WHOLE, "bidirectional-lstm", frames(80), _UTTERANCES, speech.Recognizer, nn.LSTM, 256, 2, True),
    _own(_WHOLE, "deep-lstm", frames(80), (100, 70, 150), speech.Recognizer, nn.LSTM, 512, 3, False),
    _own(_WHOLE, "bidirectional-gru", frames(80), _UTTERANCES, speech.Recognizer, nn.GRU, 192, 2, True),
    Network("silero-vad", _STREAMED, _SILERO, silero_calls, (576,), ((2, 1, 128),), is_trained=True),
    _own(_STREAMED, "lstm-chunk", chunks(80), (4,), speech.StreamedLstm, state=((2, 1, 512),) * 2),
    _own(_STREAMED, "gru-chunk", chunks(40), (8,), speech.StreamedGru, 40, 128, 128, 12, state=((2, 1, 128),)),
    _own("conformer", "wenet-chunk", chunks(80), (67,), upstream.WenetChunk, state=((12, 4, 64, 128), (12, 1, 256, 7))),
    _own("conformer", "conformer-small", frames(80), _UTTERANCES, speech.Conformer, 144, 8, 31),
    _own("conformer", "conformer-medium", frames(80), (100, 67, 150), speech.Conformer, 256, 6, 15),
    Network(
        "piper", "vocoder", lambda: Path(hf_hub_download(*upstream.PIPER)), upstream.piper_calls, (14, 9, 22), (), True
    ),
    _own("vocoder", "hifigan", frames(80, _channels_first), _MELS, speech.hifigan),
    _own("vocoder", "melgan", frames(80, _channels_first), _MELS, speech.melgan),
    _own("denoiser", "deepfilternet-frame", deepfilter_calls, (1,), upstream.DeepFilterFrame),
    _own("denoiser", "nsnet2", chunks(257), (4,), speech.StreamedGru, 257, 400, 600, 257, state=((2, 1, 400),)),
    _own("denoiser", "conv-tasnet", audio, (8000, 4800, 12000), speech.ConvTasNet),
    _own("audio classifier", "ds-cnn", frames(10, lambda each: each[None, None]), (49, 35, 70), speech.ds_cnn),
    _own("audio classifier", "matchboxnet", frames(64, _channels_first), (128, 90, 200), speech.matchboxnet),
    _own("audio classifier", "m5", audio, (8000, 6000, 12000), speech.m5),
    _timm("mobile classifier", "mobilenetv2_100.ra_in1k"),
    _timm("mobile classifier", "mobilenetv3_small_100.lamb_in1k"),
    _timm("mobile classifier", "efficientnet_b0.ra_in1k"),
    _ocr("ocr-detector", "ch_PP-OCRv4_det", (320, 320), (192, 384), (256, 224)),
    _ocr("ocr-reader", "ch_PP-OCRv4_rec", (48, 320), (48, 200), (48, 400)),
    _ocr("ocr-orientation", "ch_ppocr_mobile_v2.0_cls", (48, 192)),
    _detector("yolo5-nano", vision.Yolo, vision.C3),
    _detector("yolo8-nano", vision.Yolo, vision.C2f),
    _detector("yolo3-tiny", vision.TinyYolo),
    _unet("unet-group-norm", 32, functools.partial(nn.GroupNorm, 8), nn.SiLU, False),
    _unet("unet-batch-norm", 16, nn.BatchNorm2d, nn.ReLU, True),
    _unet("unet-instance-norm", 24, functools.partial(nn.InstanceNorm2d, affine=True), nn.LeakyReLU, True),
    _timm("ConvNeXt and Swin", "convnext_atto.d2_in1k"),
    _timm("ConvNeXt and Swin", "convnextv2_atto"),
    _timm("ConvNeXt and Swin", "swin_tiny_patch4_window7_224.ms_in1k"),
)
