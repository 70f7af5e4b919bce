"""Meeting the budgets for memory, with the builder's own figures as the proof."""

from .activations import BudgetError

__all__ = ["BudgetError"]  # pickles name it here
