"""Recurrent layers over chains and trees, and the replay that commits an accepted path."""

from forerun.kernels.recurrent.launch import RecurrentPass

__all__ = ["RecurrentPass"]
