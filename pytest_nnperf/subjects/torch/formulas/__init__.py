"""One module per family of torch's ops. Importing this package registers them all."""

from . import contractions, elementwise, fused, movement

__all__ = ["contractions", "elementwise", "fused", "movement"]
