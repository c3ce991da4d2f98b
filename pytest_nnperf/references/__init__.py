"""Where the old side of a comparison comes from."""
