"""Converted models on disk: their files, and the engine cache. Nothing here imports torch."""
