"""Meeting the budgets for memory, with the builder's own figures as the proof."""

from ...core.errors import BudgetError

__all__ = ["BudgetError"]  # pickles name it here
