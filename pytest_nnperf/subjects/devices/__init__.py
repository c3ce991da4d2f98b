"""Accelerators, whichever library runs on them."""
