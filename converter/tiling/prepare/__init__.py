"""Rewrites before planning, which let tiles pass through more of a graph."""
