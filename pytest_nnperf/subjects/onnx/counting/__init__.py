"""Shapes, operation counts and memory. Nothing here runs a model."""

from . import formulas  # noqa: F401
