"""Baseline files and their weightless twins."""
