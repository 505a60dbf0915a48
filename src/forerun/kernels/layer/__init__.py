"""The small operations between a decoder layer's matrix products, each as one launch."""

from forerun.kernels.layer.launch import HeadNorms, gated_silu, rms_norm, rotate_heads

__all__ = ["HeadNorms", "gated_silu", "rms_norm", "rotate_heads"]
