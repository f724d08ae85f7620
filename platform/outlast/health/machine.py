"""The files through which the kernel describes a machine. With another root, it is a recorded one."""

import hashlib
import os
import socket
from dataclasses import dataclass
from pathlib import Path

NAME_VARIABLE = "OUTLAST_NODE_NAME"


@dataclass(frozen=True)
class Machine:
    root: Path = Path("/")

    def path(self, path: str | Path) -> Path:
        return path if isinstance(path, Path) else self.root / path.lstrip("/")

    def text(self, path: str | Path) -> str:
        """Empty for a file that is absent or refuses to be read, as many in sysfs do."""
        try:
            return self.path(path).read_text(errors="replace").strip()
        except OSError:
            return ""

    def number(self, path: str | Path) -> int | None:
        text = self.text(path)
        return int(text) if text.removeprefix("-").isdecimal() else None

    def glob(self, pattern: str) -> list[Path]:
        return sorted(self.root.glob(pattern.lstrip("/")))

    def field(self, path: str, name: str) -> str:
        """From a file of `name: value` lines."""
        pairs = (line.partition(":") for line in self.text(path).splitlines())
        return next((value.strip() for key, _, value in pairs if key.strip() == name), "")

    def boot_id(self) -> str:
        return self.text("/proc/sys/kernel/random/boot_id")

    def identity(self) -> str:
        """Outlasts raylets and reboots. Clones share a machine id, and replacements reuse a host name."""
        machine_id = hashlib.sha256(self.text("/etc/machine-id").encode()).hexdigest()[:8]
        return os.environ.get(NAME_VARIABLE) or f"{socket.gethostname()}-{machine_id}"


def pci_address(text: str) -> str:
    """As sysfs writes it, from the shorter form in an Xid line or the longer one of NVML."""
    domain, bus, device = (int(part, 16) for part in text.partition(".")[0].split(":"))
    return f"{domain:04x}:{bus:02x}:{device:02x}.0"


def number_list(text: str) -> set[int]:
    """From the kernel's `0-3,8`."""
    spans = (part.split("-") for part in text.split(",") if part)
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}
