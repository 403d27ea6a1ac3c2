"""Plan candidates, spend the budget, choose."""
