"""From a raw trace to the graph that the passes take."""
