"""The stages that turn documents into a data directory, and its reuse."""
