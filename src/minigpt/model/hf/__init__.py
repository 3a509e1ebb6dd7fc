"""Hugging Face checkpoints, without `transformers`. `gpt2` and `llama` each hold a two-way weight map."""
