"""Any Python callable as a subject."""
