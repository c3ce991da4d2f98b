"""Which ops differ between two results."""
