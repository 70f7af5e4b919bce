"""Generation with Transformers' own loop. Importing a module of this package imports Transformers."""
