"""One module for each kind of check. Its `measure` gathers the evidence, and the rest judges that evidence."""
