"""OpenVINO IR, and its quantiser NNCF."""
