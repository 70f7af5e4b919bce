"""A portable model on its target: building its engines there, and checking them against saved answers."""
