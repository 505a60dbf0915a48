"""Tensors in, tensors out. Each launcher runs Triton on CUDA and PyTorch elsewhere."""
