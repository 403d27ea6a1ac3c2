"""Drop-ins for well-known export scripts. Each module has `main(arguments)`, and writes plain files, not a bundle."""

NAMES = ("wave-classifier", "wenet", "deepfilternet", "convert-model", "paddle-lite")
