"""How `Result.view` and `Comparison.view` reach the renderer, which is in a higher layer."""

from collections.abc import Callable, Mapping
from typing import Any

render: Callable[[Any, str, str, Mapping[str, Any]], str]
"""Takes a result or a comparison, the kind of view, the format and the options. The package's `__init__` sets it."""
