"""The power model, the savings ledger, budgets and power limits."""
