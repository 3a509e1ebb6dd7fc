"""Conversations for supervised fine-tuning: reading, splitting, tokenizing and packing."""
