"""What a team would get from each runtime by its own recipe. A rival is built once, and then opened."""

import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

from modelport.runtime.core.tensors import read_case
from modelport.runtime.system.cpu import this_cpu


@dataclass(frozen=True)
class Rival:
    """`build` takes the network's folder and its own, and `open` those and the threads. A call gives a list."""

    build: Callable
    open: Callable


def _calibration(folder):
    return [read_case(path).inputs for path in sorted((folder / "calibration").iterdir())]


def _timed(folder):
    return read_case(min((folder / "judging").iterdir())).inputs


def _copy(folder, own):
    shutil.copyfile(folder / "plain.onnx", own / "model.onnx")


def _preprocessed(folder, own):
    from onnxruntime.quantization.shape_inference import quant_pre_process

    model = onnx.load(folder / "plain.onnx")
    if model.opset_import[0].version < 13:  # Scales for each channel need it.
        model = onnx.version_converter.convert_version(model, 13)
    quant_pre_process(model, own / "float.onnx", skip_symbolic_shape=True)
    return own / "float.onnx"


def _dynamic_int8(folder, own):
    """Its convolutions are left in float, since in dynamic int8 they are slower."""
    from onnxruntime.quantization import quantize_dynamic

    source = _preprocessed(folder, own)
    # Its scales for each channel do not run where a constant has a batch of matrices.
    graph = onnx.load(source).graph
    batched = {each.name for each in graph.initializer if len(each.dims) > 2}
    left = [node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in batched]
    settings = {"per_channel": True, "reduce_range": this_cpu().saturates_int8, "nodes_to_exclude": left}
    quantize_dynamic(source, own / "model.onnx", ["MatMul", "Gemm", "LSTM"], **settings)


def _static_int8(folder, own):
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    calls = iter(_calibration(folder))

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(calls, None)

    settings = {"per_channel": True, "reduce_range": this_cpu().saturates_int8, "activation_type": QuantType.QUInt8}
    quantize_static(_preprocessed(folder, own), own / "model.onnx", Reader(), **settings)


def _open_onnx(folder, own, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(own / "model.onnx", options)
    return lambda inputs: session.run(None, inputs)


def _openvino(folder, own, int8=False):
    import openvino

    model = openvino.convert_model(folder / "plain.onnx")
    if int8:
        import nncf

        model = nncf.quantize(model, nncf.Dataset(_calibration(folder)))
    openvino.save_model(model, own / "model.xml", compress_to_fp16=False)


def _open_openvino(folder, own, threads):
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(own / "model.xml", "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


def _open_tract(folder, own, threads):
    """It has one thread, and is given the timed sizes."""
    import tract

    model, example = tract.onnx().load(str(own / "model.onnx")), _timed(folder)
    for number, array in enumerate(example.values()):
        kind = "f32" if array.dtype.kind == "f" else "i64"
        model.set_input_fact(number, ",".join([*map(str, array.shape), kind]))
    for number in range(model.output_count()):
        model.set_output_fact(number, None)
    runnable = model.into_model().into_runnable()
    return lambda inputs: [each.to_numpy() for each in runnable.run(list(inputs.values()))]


def _run(program, *arguments, cwd):
    if (found := shutil.which(program)) is None:
        raise FileNotFoundError(f"{program} is not installed")
    subprocess.run([found, *arguments], cwd=cwd, check=True, capture_output=True, timeout=120)


def _ncnn(folder, own):
    _copy(folder, own)
    shapes = ",".join(str(list(array.shape)).replace(" ", "") for array in _timed(folder).values())
    _run("pnnx", "model.onnx", f"inputshape={shapes}", "fp16=0", cwd=own)


def _open_ncnn(folder, own, threads):
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    if net.load_param(str(own / "model.ncnn.param")) or net.load_model(str(own / "model.ncnn.bin")):
        raise ValueError("ncnn lacks one of its layers")
    outputs = sorted(net.output_names())

    def call(inputs):
        with net.create_extractor() as extractor:
            for number, array in enumerate(inputs.values()):
                extractor.input(f"in{number}", ncnn.Mat(array[0] if len(array) == 1 else array).clone())
            return [np.array(extractor.extract(name)[1]) for name in outputs]

    return call


def _litert(folder, own):
    """onnx2tf guesses which axis has the channels, so it is given only networks of images and waveforms."""
    ((name, example), *others) = _timed(folder).items()
    if others or not any(node.op_type == "Conv" for node in onnx.load(folder / "plain.onnx").graph.node):
        raise ValueError("onnx2tf is only for convolutional networks with one input")
    _copy(folder, own)
    # It would download these images, only to check shapes.
    np.save(own / "calibration_image_sample_data_20x128x128x3_float32.npy", np.zeros((20, 128, 128, 3), np.float32))
    _run("onnx2tf", "-i", "model.onnx", "-o", ".", "-n", "-ois", f"{name}:{','.join(map(str, example.shape))}", cwd=own)


def _open_litert(folder, own, threads):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(own / "model_float32.tflite"), num_threads=threads)
    interpreter.allocate_tensors()
    (given,), (made,) = interpreter.get_input_details(), interpreter.get_output_details()
    (expected,) = read_case(min((folder / "judging").iterdir())).outputs.values()

    def call(inputs):
        (array,) = inputs.values()
        interpreter.set_tensor(
            given["index"], array if array.shape == tuple(given["shape"]) else np.moveaxis(array, 1, -1)
        )
        interpreter.invoke()
        result = interpreter.get_tensor(made["index"])
        return [result if result.shape == expected.shape else np.moveaxis(result, -1, 1)]

    return call


ORT_FP32, TRACT = "ONNX Runtime fp32", "tract fp32"
RIVALS = {
    ORT_FP32: Rival(_copy, _open_onnx),
    "ONNX Runtime dynamic int8": Rival(_dynamic_int8, _open_onnx),
    "ONNX Runtime static int8": Rival(_static_int8, _open_onnx),
    "OpenVINO fp32": Rival(_openvino, _open_openvino),
    "OpenVINO int8": Rival(lambda folder, own: _openvino(folder, own, int8=True), _open_openvino),
    TRACT: Rival(_copy, _open_tract),
    "ncnn": Rival(_ncnn, _open_ncnn),
    "LiteRT fp32": Rival(_litert, _open_litert),
}
