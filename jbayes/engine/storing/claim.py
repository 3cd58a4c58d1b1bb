"""One process at a time in a checkpoint's folder, without file locks, which some systems lack.

A claim is a file that names its process. If that process is alive on this host, another is refused.
Whether one on another host is alive cannot be known, so its claim is taken over, and it stops
before its next write.
"""

import json
import secrets
import socket
from pathlib import Path
from typing import Any

from jbayes.errors import InputError
from jbayes.numerics.files import replacing

FILE = "lock"


class Claim:
    def __init__(self, folder: Path) -> None:
        import psutil

        self._path, process = folder / FILE, psutil.Process()
        if _is_alive(self._holder()):
            raise InputError(
                f"The checkpoint {folder} is in use by a process that is still running."
            )
        self._own = {
            "host": socket.gethostname(),
            "pid": process.pid,
            "started": process.create_time(),
            "token": secrets.token_hex(8),
        }
        with replacing(self._path) as scratch:
            scratch.write_text(json.dumps(self._own))

    def require_held(self) -> None:
        if (holder := self._holder()) != self._own:
            raise InputError(
                f"The checkpoint {self._path.parent} has been taken over by a process on "
                f"{holder.get('host', 'another host')}, which goes on with the run."
            )

    def release(self) -> None:
        if self._holder() == self._own:
            self._path.unlink()

    def _holder(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}


def _is_alive(holder: dict[str, Any]) -> bool:
    import psutil

    if holder.get("host") != socket.gethostname():
        return False
    try:
        process = psutil.Process(holder["pid"])
        # The start time tells it from a later process with the same number.
        same = abs(process.create_time() - holder["started"]) < 2
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
