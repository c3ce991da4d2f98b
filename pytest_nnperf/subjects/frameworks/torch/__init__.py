"""Watching, counting and steering torch itself. Import these modules only once the user's code has loaded torch."""
