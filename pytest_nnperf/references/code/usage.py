"""What a worker saw its test use. All paths are absolute."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Usage:
    files: set[str] = field(default_factory=set)
    """Every file that the process read, imported or mapped."""
    modules: dict[str, str] = field(default_factory=dict)
    """The file of each imported module outside Python's own library."""
    at_startup: set[str] = field(default_factory=set)
    """The files of the modules that every process has, since a .pth file imports them."""
    opened: set[str] = field(default_factory=set)
    """The files that the test read as data, or tried to."""
    read_as_source: set[str] = field(default_factory=set)
    """The modules whose text was read, as torch.jit and Triton do. Their functions may count without having run."""
    created: set[str] = field(default_factory=set)
    """The files that it wrote from scratch before any read."""
    listed: set[str] = field(default_factory=set)
    looked_for: set[str] = field(default_factory=set)
    failed_imports: set[str] = field(default_factory=set)
    ran: set[tuple[str, int]] | None = None
    """The file and first line of each of the project's functions that ran. None if some may have gone unseen."""
    has_children: bool = False
    has_native_code: bool = False
    """Whether the project has an extension module, or uses ctypes."""
