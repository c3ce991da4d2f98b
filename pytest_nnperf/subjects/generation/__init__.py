"""A generation: prefill and decode, each as a subject of its own."""
