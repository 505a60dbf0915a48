"""Fits a drafter to a model that ships none."""
