"""Drop-ins for well-known export scripts. Each module has `main(arguments)`, and writes plain files, not a bundle."""

MODULES = {
    "wave-classifier": "wave_classifier",
    "wenet": "wenet",
    "deepfilternet": "deepfilternet",
    "convert-model": "convert_model",
    "paddle-lite": "paddle_lite_command",
}
