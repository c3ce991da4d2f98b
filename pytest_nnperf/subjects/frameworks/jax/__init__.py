"""JAX's primitives, for a call that runs them."""
