"""Cleaning, deduplication, decontamination and the leak check."""
