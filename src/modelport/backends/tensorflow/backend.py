"""Keras models, SavedModels and Estimators as sources; SavedModel and TensorFlow Lite as formats."""

from modelport.build.core.environments import Environment
from modelport.build.core.table import Backend, Format, Framework, Inspector, SourceKind, Step
from modelport.runtime.engines.table import LITERT, TENSORFLOW, Need

_HERE = "modelport.backends.tensorflow"
TF2ONNX = Need("tf2onnx", "tensorflow")
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")

# What workers import, beside TensorFlow 2.15. Later onnx releases need a newer ml_dtypes than it admits.
BESIDE_TF_2_15 = (
    "tf2onnx==1.17.0", "onnx==1.18.0", "onnxruntime>=1.26", "psutil>=5.9", "pydantic>=2.7",
    "sympy>=1.13", "pillow>=10.3",
)  # fmt: skip
# onnx-ir needs ml_dtypes 0.5 as well. TensorFlow 2.15 pins 0.3, and runs with 0.5.
OVER_TF_2_15 = ("ml_dtypes>=0.5,<0.6", "onnx-ir>=1.2,<2")
TF_IMPORTS = ("tensorflow", "tf2onnx", "onnx_ir", "onnxruntime", "pydantic")


BACKEND = Backend(
    "tensorflow",
    (
        Framework(
            "estimator",
            f"{_HERE}.source.estimator:open_estimator",
            packages=("tensorflow_estimator",),
            title="Estimator",
        ),
        Framework(
            "tensorflow",
            f"{_HERE}.source.model:open_model",
            packages=("tensorflow", "keras", "tf_keras"),
            title="TensorFlow",
            takes=("a Keras model", "a tf.Module", "a tf.function"),
        ),
        SourceKind("Keras", f"{_HERE}.source.keras_file:open_keras", (TENSORFLOW,), _KERAS_SUFFIXES),
        SourceKind("SavedModel", f"{_HERE}.source.savedmodel:open_saved_model", (TENSORFLOW,), (), SAVED_MODEL_FILES),
        Inspector("Keras", f"{_HERE}.describe:read_keras", (TENSORFLOW,), _KERAS_SUFFIXES),
        Inspector("SavedModel", f"{_HERE}.describe:read_saved_model", (TENSORFLOW,), (), SAVED_MODEL_FILES),
        Inspector("TensorFlow Lite", f"{_HERE}.describe:read_tflite", (LITERT,), (".tflite",)),
        Format("tf-savedmodel", "tensorflow", ".savedmodel", alone=True),
        Format("tflite", "litert", ".tflite", ("fp32", "fp16", "int8")),
        Step(
            "tf-onnx",
            f"{_HERE}.export.to_onnx:run",
            (TENSORFLOW, TF2ONNX),
            "tensorflow",
            "onnx",
            reads=("opset", "has_own_opset"),
        ),
        Step("tf-savedmodel", f"{_HERE}.export.savedmodel:run", (TENSORFLOW,), "tensorflow", "tf-savedmodel"),
        Step("tflite", f"{_HERE}.export.tflite:run", (TENSORFLOW,), "tensorflow", "tflite", uses_samples=True),
    ),
    rank=40,
    planner=f"{_HERE}.plans:TensorFlowPlanner",
    libraries=("tensorflow", "tensorflow-cpu", "keras", "tf-keras", "tf2onnx", "ai-edge-litert"),
    reads={"Keras models and SavedModels": (TENSORFLOW, TF2ONNX)},
    environments={
        "estimator": Environment(
            "TensorFlow 2.15, the last with tf.estimator",
            "3.11",
            ("tensorflow-cpu==2.15.1", *BESIDE_TF_2_15, "ai-edge-litert>=2.4", "openvino>=2026.5"),
            (*TF_IMPORTS, "tensorflow_estimator"),
            OVER_TF_2_15,
        )
    },
)
