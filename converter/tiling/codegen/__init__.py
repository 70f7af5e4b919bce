"""Writes a plan's stages into the graph as tiles."""
