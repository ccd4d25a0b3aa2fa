"""A JAX trainer for language models, with Hugging Face checkpoints in and out."""

__version__ = "0.1.0"
