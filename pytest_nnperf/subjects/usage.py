"""What a session saw a test use. All paths are absolute."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Usage:
    modules: set[str] = field(default_factory=set)
    """The files of the project's modules that it imports, directly or not."""
    opened: set[str] = field(default_factory=set)
    """The files that Python read as data, or tried to."""
    read_natively: set[str] = field(default_factory=set)
    """The files that the system reported as read, by any process."""
    created: set[str] = field(default_factory=set)
    """The files that it wrote from scratch before any read."""
    written: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)
    looked_for: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    """The names of the modules that its code, or a child process, asked for."""
    failed_imports: set[str] = field(default_factory=set)
    functions: set[tuple[str, int]] = field(default_factory=set)
    """The file and the first line of each function of the project that ran, up to and in its first calls."""
    has_children: bool = False
    has_native_code: bool = False
    """Whether the project has an extension module, or uses ctypes."""
    has_connection: bool = False
    """Whether it talks to another process over a socket, such as a database that both sides would share."""
    has_unseen_reads: bool = False
    """Whether native code or a child process may have read files without being seen."""
    named_packages: set[str] = field(default_factory=set)
    """A file of each installed package that the project's own code imports."""
    packages: set[str] = field(default_factory=set)
    """The same for every package that those import in turn."""
    libraries: set[str] = field(default_factory=set)
    """The session's shared libraries, which one package may load from another without importing it."""
    of_earlier_tests: set[str] = field(default_factory=set)
    """What the session read before. This test may get it from a cache, and not read it again."""

    def add(self, other: Usage) -> None:
        for name, value in vars(other).items():
            vars(self)[name] |= value
