"""Rewrites of graphs that both capture and the passes use."""
