"""Paddle Inference and Paddle-Lite."""
