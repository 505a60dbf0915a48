"""Fits a drafter to a model that ships none."""

from forerun.distill.run import DistillSettings, distill

__all__ = ["DistillSettings", "distill"]
