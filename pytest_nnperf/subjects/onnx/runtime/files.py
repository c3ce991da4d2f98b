"""The files from which onnxruntime opens one model. Each is written when first needed."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....core import scratch
from ....core.errors import NnperfError
from ..model import digests, dtypes, write
from ..model.build import MissingWeightsError
from ..model.graph import FileRegion, Model
from ..model.inputs import Feeds
from .providers import import_onnxruntime

_FIRST_RUNTIME_THAT_LINKS = (1, 22)


class Purpose(Enum):
    TIMING = auto()
    PROFILING = auto()
    """A profiled run, which needs the tags that map kernels back to nodes."""
    OBSERVING = auto()
    """A run that records value-dependent shapes and branches, for which it needs extra nodes."""
    READING = auto()
    """A run of which only the outputs are used."""


class Form(Enum):
    ORIGINAL = auto()
    """The user's own file."""
    LINKED = auto()
    """The graph with tags, which refers to the weights in their existing files."""
    COPY = auto()
    """The graph with tags, and a copy of the weights."""


class ModelFile(NamedTuple):
    path: Path
    weights_folder: Path | None = None


def _storable(array: dtypes.Array, dtype: int) -> dtypes.Array:
    """The array in a form that plain numpy loads without pickle."""
    if dtype == dtypes.STRING:
        return array.astype(str)
    return array if dtype in dtypes.NATIVE else array.view(f"u{array.itemsize}")


class Files:
    def __init__(self, model: Model, external_data: bool = False) -> None:
        """`external_data` asks for a copy with its weights in a file of their own, though they would fit inline."""
        self.model = model
        self._wants_external_data = external_data
        self._written: dict[tuple[Form, bool], ModelFile] = {}
        self._inputs: weakref.WeakKeyDictionary[Feeds, Path] = weakref.WeakKeyDictionary()
        self._copied: dict[int, FileRegion] = {}
        self._parent: Files | None = None
        self._lock = threading.RLock()  # Both sides of a round open at once, and may be one model.
        self._numbers = itertools.count()
        self._cleanup = contextlib.ExitStack()

    @cached_property
    def external_data(self) -> bool:
        return self._wants_external_data or write.has_external_data(self.model)

    @cached_property
    def graph_sha256(self) -> str:
        return digests.graph_digest(self.model)

    @cached_property
    def weights_sha256(self) -> str | None:
        try:
            return digests.tensors_digest(self.model.stored.values())
        except MissingWeightsError:
            return None

    @cached_property
    def folder(self) -> Path:
        with self.writing():
            return self._cleanup.enter_context(scratch.folder())

    def new_path(self, stem: str) -> Path:
        return self.folder / f"{stem}{next(self._numbers)}"

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise NnperfError(
                f"Could not write a working file for {self.model.name} under {tempfile.gettempdir()}: "
                f"{error.strerror}. Free some space, or point TMPDIR at a folder that has it."
            ) from None

    @cached_property
    def _regions(self) -> dict[int, FileRegion]:
        """The regions of the large weights in the user's files. Raises MissingWeightsError."""
        return write.weight_regions(self.model)

    def forms(self, purpose: Purpose) -> list[Form]:
        """The forms to try, best first. A copy opens where the others may not, as with nodes that share a name."""
        version = tuple(int(part) for part in import_onnxruntime().__version__.split(".")[:2])
        can_link = version >= _FIRST_RUNTIME_THAT_LINKS
        if purpose is not Purpose.TIMING:
            is_worth_linking = self._regions or purpose is not Purpose.OBSERVING  # Else a copy is needed either way.
            return [Form.LINKED, Form.COPY] if can_link and is_worth_linking else [Form.COPY]
        # Linked weights are mapped from their file, which is how production opens them only if they are external.
        is_like_production = self._regions and self.external_data
        if self.model.file:
            return [Form.ORIGINAL, Form.COPY]
        return [Form.LINKED, Form.COPY] if can_link and is_like_production else [Form.COPY]

    def get(self, form: Form, purpose: Purpose) -> ModelFile:
        if form is Form.ORIGINAL:
            assert self.model.file
            return ModelFile(self.model.file)
        observing = purpose is Purpose.OBSERVING
        with self._lock, self.writing():
            if (form, observing) not in self._written:
                self._written[form, observing] = self._link(observing) if form is Form.LINKED else self._copy(observing)
        return self._written[form, observing]

    def standalone(self) -> Path:
        """A file that opens by its path alone. Raises MissingWeightsError."""
        is_original = self.forms(Purpose.TIMING)[0] is Form.ORIGINAL
        return self.get(Form.ORIGINAL if is_original else Form.COPY, Purpose.TIMING).path

    def _copy(self, observing: bool) -> ModelFile:
        path = self.new_path("model").with_suffix(".onnx")
        self._copied = write.write_copy(self.model, path, external_data=self.external_data, observing=observing)
        return ModelFile(path)

    def _linkable_regions(self) -> dict[int, FileRegion]:
        """The regions of the large weights. For a model in memory or a twin, it first writes them out, once."""
        if not self._regions:
            self.get(Form.COPY, Purpose.TIMING)
        return self._regions or self._copied

    def _link(self, observing: bool) -> ModelFile:
        places = (self._parent or self)._linkable_regions()
        folders = {os.path.dirname(os.path.realpath(file)) for file in {place.file for place in places.values()}}
        path, folder = self.new_path("graph").with_suffix(".onnx"), Path(os.path.commonpath(folders or [self.folder]))
        write.write_linked(self.model, path, places, folder, observing=observing)
        return ModelFile(path, folder)

    def part(self, outputs: Sequence[int]) -> Files:
        """The files of the submodel that computes these tensors. Closing this object closes them too."""
        part = Files(self.model.computing(outputs), self.external_data)
        part._parent = self
        self._cleanup.callback(part.close)
        return part

    def inputs(self, case: Feeds) -> Path:
        """An .npz file of the arrays, in the order of `case.types`."""
        with self._lock, self.writing():
            if case not in self._inputs:
                path = self.new_path("inputs").with_suffix(".npz")
                np.savez(path, *(_storable(case.arrays[name], dtype) for name, (dtype, _) in case.types.items()))
                self._inputs[case] = path
        return self._inputs[case]

    def close(self) -> None:
        self._cleanup.close()
