"""One decoder, the families that configure it, and Hugging Face checkpoints in and out."""
