"""From what the user passes to counted sides. `loaders.py` chooses the kind of subject."""
