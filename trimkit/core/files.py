"""File system utilities."""

import contextlib
import shutil
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

from trimkit.core.errors import InputError


@dataclass(frozen=True)
class DecompressionLimit:
    """A file may decompress to `max(min_bytes, max_ratio * file_size + extra_bytes)` bytes."""

    max_ratio: int = 100
    min_bytes: int = 256 * 2**20
    extra_bytes: int = 0

    def check_size(self, path: Path, decompressed_bytes: int) -> None:
        if decompressed_bytes > max(self.min_bytes, self.max_ratio * path.stat().st_size + self.extra_bytes):
            raise InputError(
                f"{path} unpacks to at least {decompressed_bytes / 2**20:,.0f} MiB, which exceeds the limit "
                f"of {self.max_ratio} times its size. If the file is trusted, store it uncompressed."
            )

    def check_archive(self, path: Path, archive: ZipFile) -> None:
        self.check_size(path, sum(member.file_size for member in archive.infolist()))


DECOMPRESSION_LIMIT = DecompressionLimit()


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def link_directory(link: Path, target: Path) -> None:
    """Create a symbolic link or, where Windows denies that to the user, a junction."""
    try:
        link.symlink_to(target, target_is_directory=True)
    except OSError:
        if sys.platform != "win32":
            raise
        import _winapi

        _winapi.CreateJunction(str(target), str(link))


def is_link(path: Path) -> bool:
    return path.is_symlink() or path.is_junction()


def write_atomically(path: Path, content: bytes | Path) -> None:
    """Write bytes, or copy a file with its timestamps."""
    with replace_atomically(path) as target:
        target.write_bytes(content) if isinstance(content, bytes) else shutil.copy2(content, target)
