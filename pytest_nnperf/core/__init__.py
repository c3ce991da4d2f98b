"""Plain data, settings, units and errors. Importing any of it loads only the standard library."""
