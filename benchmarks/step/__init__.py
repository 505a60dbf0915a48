"""Whole decode steps on a GPU. It is synthetic: weights are random, and acceptance is forced."""
