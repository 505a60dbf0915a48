"""Speculative decoding for PyTorch inference engines."""
