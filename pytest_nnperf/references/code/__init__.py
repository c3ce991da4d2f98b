"""The old side of a call. Code has no twin, but git has the old code."""
