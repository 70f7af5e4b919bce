"""From what users give as a model to a private copy that can be traced."""
