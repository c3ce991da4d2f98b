"""The key under which a baseline stores times, which are valid only on the machine that measured them."""

from __future__ import annotations

import contextlib
import os
import platform
import subprocess
import sys
from functools import cache
from pathlib import Path

from ..core.files import short_digest, slow_digest
from ..core.settings import Settings
from ..subjects.base import Device


@cache
def _processor() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        info = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
        # Virtual machines often give one name to several generations, so the model numbers are part of it.
        numbers = "/".join(info[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in info)
        return " ".join(f"{info.get('model name', '')} {numbers}".split())
    return platform.processor()


def machine_key(device: Device, settings: Settings) -> str:
    """A description of the hardware and the runtime settings, without the host name or the runtime's version."""
    hardware = f"{platform.system()} {platform.machine()}, {_processor()}, {os.cpu_count()} cores"
    accelerator = None if device.is_cpu or settings.machine else device.hardware()
    parts = [settings.machine or hardware, f"{device.name} {accelerator or ''}".strip()]
    parts += [f"threads={settings.thread_count}", f"optimization={settings.optimization}"]
    for name, options in (("options", settings.provider_options), ("session", settings.session_options)):
        if options:  # They may hold paths.
            plain = short_digest(repr(sorted(options.items())).encode())[:8]
            parts.append(f"{name}={slow_digest(plain, 'options')}")
    return ", ".join(parts)
