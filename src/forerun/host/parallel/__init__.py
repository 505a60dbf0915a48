"""Tensor parallelism: keeping ranks in step, and joining their logits."""
