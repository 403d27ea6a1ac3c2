import pytest

from modelport.runtime.core.errors import StepError, first_line

ORT = "[ONNXRuntimeError] : 1 : FAIL : "
CORE = "Exception from src/inference/src/cpp/core.cpp:105:\n"
UNCONVERTED = (
    f"{CORE}Check 'false' failed at src/frontends/common_translators/src/unconverted_ops_report.cpp:150:\n"
    "FrontEnd API failed with OpConversionFailure:\nModel wasn't fully converted."
)
VALIDATING = (
    "Check 'DimType::merge(merged_dimension, arg0_col_dim, arg1_row_dim)' failed at "
    "src/core/shape_inference/include/matmul_shape_inference.hpp:65:\n"
    "While validating node 'opset1::MatMul MatMul_10742 (opset1::Parameter x[0]:f32[2,3]) -> (dynamic[...])' "
    "with friendly_name 'MatMul_10742':\n"
)
ASSERT = 'INTERNAL ASSERT FAILED at "/pytorch/aten/src/ATen/core/ivalue.cpp":123, please report a bug to PyTorch. '
SCRIPT = (
    "The following operation failed in the TorchScript interpreter.\n"
    'Traceback of TorchScript (most recent call last):\n  File "model.py", line 3, in forward\n'
    "    return x + y\n           ~~~~~ <--- HERE\n"
)
RULE = "-" * 22

CAUSES = {
    "onnxruntime kernel": (
        f"{ORT}Non-zero status code returned while running Add node. Name:'/enc/n' Status Message: "
        "/onnxruntime_src/onnxruntime/core/providers/cpu/math/element_wise_ops.h:563 void "
        "onnxruntime::BroadcastIterator::Init(ptrdiff_t, ptrdiff_t) axis == 1 || axis == largest was false. "
        "Attempting to broadcast an axis by a dimension other than 1. 3 by 4\n",
        "Add node: Attempting to broadcast an axis by a dimension other than 1. 3 by 4",
    ),
    "onnxruntime load": (
        f"{ORT}Load model from /a/b.onnx failed:/onnxruntime_src/onnxruntime/core/graph/model.cc:256 "
        "onnxruntime::Model::Model(onnx::ModelProto&&, const onnxruntime::PathString&) Unsupported model IR version\n",
        "Unsupported model IR version",
    ),
    "onnxruntime template without words": (
        f"{ORT}/onnxruntime_src/onnxruntime/core/a.cc:9 onnxruntime::common::Status onnxruntime::Clip<T>::Compute("
        "onnxruntime::OpKernelContext*) const [with T = float] min->IsScalar() was false. \n",
        "min->IsScalar() was false.",
    ),
    "onnxruntime without a function": (
        f"{ORT}/onnxruntime_src/onnxruntime/core/a.cc:9 the shape (2, 3) is wrong",
        "the shape (2, 3) is wrong",
    ),
    "onnxruntime short place": (f"{ORT}matmul_helper.h:59 Compute MatMul mismatch", "MatMul mismatch"),
    "onnxruntime invalid model": (f"{ORT}This is an invalid model. Graph has a cycle", "Graph has a cycle"),
    "openvino nested": (
        f'{CORE}Exception from src/inference/src/dev/core_impl.cpp:960:\nDevice with "FOO" name is not registered\n\n',
        'Device with "FOO" name is not registered',
    ),
    "openvino same line": (f"{CORE.strip()} Check 'n > 0' failed at src/core/src/a.cpp:12: No inputs", "No inputs"),
    "openvino node": (
        f"{CORE}[CPU] Add node with name 'z' Check 'input_shape[j] == 1' failed at "
        "src/plugins/intel_cpu/src/shape_inference/custom/eltwise.cpp:52:\nEltwise dim index: 1 mismatch\n\n\n",
        "[CPU] Add node with name 'z' Eltwise dim index: 1 mismatch",
    ),
    "openvino context": (f"{VALIDATING}Incompatible MatMul dimension.\n", "Incompatible MatMul dimension."),
    "openvino conversion": (
        f"{UNCONVERTED} Failed operations detailed log:\n-- MatMul-17 with a message:\n"
        f"While validating ONNX node '<Node(MatMul): z>': {VALIDATING}Incompatible MatMul dimension.\n\nSummary:\n",
        "MatMul-17: Incompatible MatMul dimension.",
    ),
    "openvino unknown operator": (
        f"{UNCONVERTED}\nSummary:\n-- No conversion rule found for operations: my.Foo\n\n",
        "No conversion rule found for operations: my.Foo",
    ),
    "openvino without words": (f"{CORE}Check 'n > 0' failed at src/core/src/a.cpp:12\n", "Check 'n > 0' failed"),
    "nncf": (f"Cannot collect statistics: {CORE}{VALIDATING}Bad rank\n", "Cannot collect statistics: Bad rank"),
    "torch": (f"isTensor() {ASSERT}Expected Tensor but got None", "Expected Tensor but got None"),
    "torch wrapped": (f"Tracing failed: false {ASSERT}\nNo such overload", "Tracing failed: No such overload"),
    "torch without words": (
        f"i < size {ASSERT}\nException raised from at at /pytorch/c10/a.cpp:1 (most recent call first):\nframe #0: c10",
        "Check 'i < size' failed",
    ),
    "torch enforce": ("[enforce fail at inline_container.cc:222] . file not found: a", "file not found: a"),
    "torchscript": (f"{SCRIPT}RuntimeError: Dimension out of range\n", "Dimension out of range"),
    "torchscript raise": (f"{SCRIPT}builtins.ValueError: too short\n", "builtins.ValueError: too short"),
    "tflite": (
        "tensorflow/lite/kernels/reshape.cc:94 num_input_elements != num_output_elements (6 != 25)",
        "num_input_elements != num_output_elements (6 != 25)",
    ),
    "paddle": (
        "(InvalidArgument) Bad rank. (at /paddle/paddle/phi/infermeta/unary.cc:55)\n  [operator < reshape2 > error]",
        "(InvalidArgument) Bad rank.",
    ),
    "paddle user code": (
        'In user code:\n\n    File "model.py", line 3, in forward\n      return x + y\n\n'
        "    InvalidArgumentError: Broadcast dimension mismatch.\n"
        "      [Hint: Expected a == b.] (at /paddle/paddle/phi/kernels/funcs/common_shape.h:86)\n",
        "InvalidArgumentError: Broadcast dimension mismatch.",
    ),
    "paddle traceback": (
        f"\n\n{RULE}\nC++ Traceback (most recent call last):\n{RULE}\n0   paddle::Run()\n\n{RULE}\n"
        f"Error Message Summary:\n{RULE}\nNotFoundError: No file. (at ../paddle/fluid/inference/io.cc:55)\n",
        "NotFoundError: No file.",
    ),
    "a server's traceback": (
        'Failure from server:\nTraceback (most recent call last):\n  File "proxy.py", line 7, in start\n'
        "    raise OSError(\nOSError: No port is free.\n",
        "Failure from server: OSError: No port is free.",
    ),
}


@pytest.mark.parametrize(("message", "cause"), CAUSES.values(), ids=CAUSES)
def test_a_librarys_failure_gives_its_cause_and_no_place_in_its_source(message, cause):
    assert first_line(RuntimeError(message)) == f"RuntimeError: {cause}"


@pytest.mark.parametrize("message", ["my_op.cpp:12: error: no member", "model.py:31 (at most 3)", "Check 'x' first"])
def test_the_users_own_words_and_places_are_kept(message):
    assert first_line(StepError(message)) == message


def test_a_message_that_is_only_a_place_is_better_than_none():
    assert "core.cpp:105" in first_line(RuntimeError(CORE))


def test_only_the_first_line_is_kept_unless_it_leads_to_the_next():
    assert first_line(ValueError("\n\x1b[31mbad\x1b[0m\nmore")) == "ValueError: bad"
    assert first_line(ValueError("bad keys:\n\n  a, b\nmore")) == "ValueError: bad keys: a, b"


def test_an_error_without_a_message_gives_its_type():
    assert first_line(MemoryError()) == "MemoryError"


def test_a_long_line_is_cut_at_the_limit():
    assert first_line(StepError("x" * 50), 10) == "x" * 9 + "…"
