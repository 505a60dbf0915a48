"""Loading targets and drafters onto transformers' modules."""
