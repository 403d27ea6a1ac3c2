"""The platforms that `--target` names, their emulators, and the environments that `modelport env` creates."""
