"""The libraries whose ops a call may run. Each implements the `Framework` of `interface.py`."""
