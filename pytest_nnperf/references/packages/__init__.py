"""The packages that ran a recorded subject, and how to have them again."""
