"""Reading an `InferenceSession` that the user passes as a subject, and checking the names of config entries."""

from __future__ import annotations

from typing import Any

from ....core.errors import NnperfError, suggest
from ....core.session_options import entry_names
from ....core.settings import Settings
from .devices import short_name
from .providers import import_onnxruntime

_CHECKED_PREFIXES = ("session.", "optimization.", "mlas.")
_ALWAYS_KNOWN = "session.intra_op.allow_spinning"


def is_session(source: object) -> bool:
    return hasattr(source, "get_session_options") and hasattr(source, "get_providers")


def model_and_settings(session: Any) -> tuple[str | bytes, dict[str, Any]]:
    """The model and the settings that would open the same session again."""
    model = getattr(session, "_model_path", None) or getattr(session, "_model_bytes", None)
    if not model:
        raise NnperfError("This InferenceSession does not keep its model. Pass the model's path, and session_options=.")
    provider = session.get_providers()[0]
    options = dict(session.get_provider_options().get(provider, {}))
    index = int(options.pop("device_id", 0))
    device = f"{short_name(provider)}:{index}" if index else short_name(provider)
    return model, {"device": device, "provider_options": options, "session_options": session.get_session_options()}


def check_entry_names(settings: Settings) -> None:
    """Raises NnperfError for an unknown config entry, which onnxruntime would silently ignore."""
    given = [name for name in settings.session_options if name.startswith(_CHECKED_PREFIXES)]
    known = entry_names(import_onnxruntime().SessionOptions.__module__) if given else frozenset()
    for name in given if _ALWAYS_KNOWN in known else ():
        if name not in known:
            raise NnperfError(
                f"session_options: this onnxruntime has no entry {name!r}. {suggest(name, sorted(known))}"
            )
