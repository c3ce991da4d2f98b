"""Views of results as neutral tables, and one renderer per format."""
