"""A model and its draft model, in Forerun, llama.cpp and transformers."""
