"""The pytest session of one side, which runs in the working tree or in an old commit, and pauses at measured calls."""
