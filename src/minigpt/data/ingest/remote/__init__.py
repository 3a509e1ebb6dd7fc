"""Downloading sources."""
