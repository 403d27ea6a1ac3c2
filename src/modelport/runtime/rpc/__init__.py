"""Call functions in a worker process, where a crash, a hang or a leak costs only the call."""
