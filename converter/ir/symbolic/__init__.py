"""Dynamic sizes as sympy expressions: what holds for all of them, and their forms in text and integers."""
