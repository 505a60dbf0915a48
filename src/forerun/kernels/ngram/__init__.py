"""Finding the end of a sequence earlier in the same request."""

from forerun.kernels.ngram.launch import ngram_candidates, ngram_lookup

__all__ = ["ngram_candidates", "ngram_lookup"]
