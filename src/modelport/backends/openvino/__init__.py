"""OpenVINO IR, and its quantizer NNCF."""
