"""Paddle-Lite, which runs in an environment of its own."""
