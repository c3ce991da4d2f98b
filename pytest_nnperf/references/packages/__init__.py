"""The packages and the environment variables of an old side, and how to have them again."""
