"""From a graph to an engine: its profiles, its network, and the engine cache."""
