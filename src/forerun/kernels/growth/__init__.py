"""The bookkeeping of a draft tree that grows level by level."""

from forerun.kernels.growth.launch import add_level, extend_mask, plant_tree, prune_tree

__all__ = ["add_level", "extend_mask", "plant_tree", "prune_tree"]
