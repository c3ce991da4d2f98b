"""The code that `benchmarks.calls` copies into a repository, and edits at each "# edit".

`build` returns a call, its inputs and its setup.
"""
