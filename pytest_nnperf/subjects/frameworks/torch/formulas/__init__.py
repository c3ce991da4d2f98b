"""One module per family of torch's ops. Importing this package registers them all."""

from . import collectives, contractions, elementwise, fused, movement

__all__ = ["collectives", "contractions", "elementwise", "fused", "movement"]
