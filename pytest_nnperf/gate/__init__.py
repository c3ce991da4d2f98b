"""Budgets, tolerances, verdicts and op alignment."""
