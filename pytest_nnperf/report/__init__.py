"""Views of results as format-independent tables, and one renderer per format."""
