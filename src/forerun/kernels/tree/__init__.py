"""Building draft trees, and the masks under which a model reads them."""

from forerun.kernels.tree.launch import best_nodes, score_children, top_tokens, tree_ancestors

__all__ = ["best_nodes", "score_children", "top_tokens", "tree_ancestors"]
