"""Forerun beside transformers and llama.cpp, on the CPU."""
