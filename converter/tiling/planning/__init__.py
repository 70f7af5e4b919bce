"""Chooses the stages, and the tiles of each."""
