"""Paddle models, Paddle Inference and Paddle-Lite."""
