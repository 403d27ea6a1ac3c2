"""Keep the libraries that we call from reporting usage, or looking for a cloud host."""

import os

_OPT_OUTS = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",  # NNCF has no opt-out of its own; this swaps its reporter for a stub.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "NO_GCE_CHECK": "true",  # TensorFlow would ask a cloud host's metadata server for credentials.
    "TF_CPP_MIN_LOG_LEVEL": "2",  # Its notices and warnings would bury ours. Errors still show.
}


def switch_off_telemetry() -> None:
    """Set each opt-out that the user has not set. Libraries read them on import, and workers inherit them."""
    for name, value in _OPT_OUTS.items():
        os.environ.setdefault(name, value)
