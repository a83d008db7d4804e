"""Stores task results under a key that hashes everything that determines them."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from trimkit.core.errors import StageError
from trimkit.core.files import is_link, write_atomically
from trimkit.pipeline.environment import get_library_versions, hash_package_source
from trimkit.pipeline.planning.task import Task

RECORD_FILE_NAME = "entry.json"
_CACHE_FILE_NAME = re.compile(r"run-[0-9a-f]{32}|[0-9a-f]{64}")
MIN_FILE_AGE_NANOSECONDS = 2_000_000_000
"""A younger file could change again without a new timestamp, so its digest is not reused."""


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_size_and_time(path: Path) -> list[int]:
    file_stat = path.stat()
    return [file_stat.st_size, file_stat.st_mtime_ns]


def list_files(directory: Path, follow_links: bool = False) -> Iterator[Path]:
    # Unlike `os.walk`, this also treats a Windows junction as a link.
    for parent, subdirectories, names in directory.walk(follow_symlinks=follow_links):
        subdirectories.sort()
        yield from (path for name in sorted(names) if (path := parent / name).is_file())


@dataclass(frozen=True)
class CacheEntry:
    directory: Path
    digest: str
    """A hash of the task's key and of the files that user code read during the task."""
    notes: list[str]

    def read_json(self, name: str, default: Any = None) -> Any:
        path = self.directory / name
        return json.loads(path.read_bytes()) if path.exists() else default


class Cache:
    def __init__(self) -> None:
        root = os.environ.get("TRIMKIT_CACHE") or platformdirs.user_cache_dir("trimkit")
        self.root = Path(root).expanduser().resolve()
        self._content_digests: dict[str, str] = {}

    def get_content_digest(self, location: str) -> str:
        """Return the digest of a user file or directory, computed once per run."""
        if location not in self._content_digests:
            self._content_digests[location] = self._hash_content(location)
        return self._content_digests[location]

    def _hash_content(self, location: str) -> str:
        """Files whose size, inode and both timestamps are unchanged are not read again."""
        root, memo_path = Path(location), self.root / "digests" / hash_json(location)
        previous, current, now = _read_json(memo_path) or {}, {}, time.time_ns()
        for path in list_files(root, follow_links=True) if root.is_dir() else filter(Path.is_file, [root]):
            name, file_stat = path.relative_to(root).as_posix(), path.stat()
            fingerprint = [file_stat.st_size, file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_ctime_ns]
            previous_fingerprint, digest = previous.get(name, (None, None))
            is_stable = now - file_stat.st_ctime_ns > MIN_FILE_AGE_NANOSECONDS
            digest = digest if previous_fingerprint == fingerprint else hash_file(path)
            current[name] = [fingerprint if is_stable else None, digest]
        if current != previous:
            with contextlib.suppress(OSError):  # The memo is only an optimization.
                write_atomically(memo_path, json.dumps(current).encode())
        digests = {name: digest for name, (_, digest) in current.items()}
        return hash_json([root.is_file() and root.suffix, digests])

    def _hash_tracked_path(self, location: str) -> str:
        """Hash a file's content, or the names that a directory or a pattern such as `dir/*.csv` lists.

        `dir/**` denotes a directory that a library read, and hashes the metadata of all its files.
        """
        path = Path(location)
        if path.name == "**":
            files = list_files(path.parent, follow_links=True)
            return hash_json(
                {str(file): [*get_size_and_time(file), file.stat().st_ctime_ns] for file in files}
            )
        if path.is_dir() or path.name.startswith("*"):
            names = path.iterdir() if path.is_dir() else path.parent.glob(path.name)
            return hash_json(sorted(child.name for child in names))
        return self.get_content_digest(location)

    def compute_key(self, task: Task, inputs: Mapping[str, CacheEntry]) -> str:
        options = json.dumps(task.options, sort_keys=True)
        for location in sorted(task.files, key=len, reverse=True):
            options = options.replace(json.dumps(location)[:-1], '"' + self.get_content_digest(location))
        input_digests = {name: entry.digest for name, entry in inputs.items()}
        content_digests = [self.get_content_digest(location) for location in task.files]
        environment = hash_package_source(), get_library_versions(task.framework), task.device
        return hash_json(
            [task.function, task.framework, options, content_digests, input_digests, *environment]
        )

    def _get_entry_directory(self, key: str, task: Task | None = None) -> Path:
        """With `task`, the directory also depends on `task.files` and the working directory, because
        user code may read additional files relative to either."""
        return self.root / "entries" / (hash_json([key, task.files, str(Path.cwd())]) if task else key)

    def find_entry(self, key: str, task: Task) -> CacheEntry | None:
        """Return the entry if it is intact and no file that it read or links to has changed."""
        directories = self._get_entry_directory(key), self._get_entry_directory(key, task)
        return next(filter(None, (self._load_valid_entry(path, key, task) for path in directories)), None)

    def find_entries(self, tasks: Sequence[Task]) -> dict[Task, CacheEntry]:
        """Return the entries of the cached `tasks`, which must be in topological order."""
        entries: dict[Task, CacheEntry] = {}
        for task in tasks:
            if all(source in entries for source in task.inputs.values()):
                key = self.compute_key(task, {name: entries[source] for name, source in task.inputs.items()})
                if entry := self.find_entry(key, task):
                    entries[task] = entry
        return entries

    def _load_valid_entry(self, directory: Path, key: str, task: Task) -> CacheEntry | None:
        if not (record := _read_json(directory / RECORD_FILE_NAME)):
            return None
        try:
            for name, (*size_and_time, digest) in record["files"].items():
                path = directory / name
                if get_size_and_time(path) != size_and_time and hash_file(path) != digest:
                    return None
            if any(self._hash_tracked_path(path) != digest for path, digest in record["reads"].items()):
                return None
            links = (path.resolve() for path in directory.iterdir() if is_link(path))
            has_valid_links = all(any(map(link.is_relative_to, task.files)) for link in links)
            return _create_entry(directory, key, record) if has_valid_links else None
        except OSError, AttributeError, KeyError, TypeError, ValueError:
            return None

    def create_lock(self, key: str) -> FileLock:
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / "locks" / key)

    @contextlib.contextmanager
    def open_attempt(self, key: str, clear_scratch: bool = False) -> Iterator[tuple[Path, Path]]:
        """Yield an empty output directory and the persistent scratch directory. Requires the key's lock."""
        attempt_directory = self.root / "attempts" / key
        for stale_path in attempt_directory.glob("*" if clear_scratch else "output-*"):
            shutil.rmtree(stale_path, ignore_errors=True)
        output, scratch = attempt_directory / f"output-{uuid.uuid4().hex}", attempt_directory / "scratch"
        for directory in (output, scratch):
            directory.mkdir(parents=True, exist_ok=True)
        try:
            yield output, scratch
        finally:
            shutil.rmtree(output, ignore_errors=True)

    def commit_entry(
        self, key: str, task: Task, output: Path, notes: list[str], reads: list[str]
    ) -> CacheEntry:
        for location in task.files:
            if self._content_digests[location] != self._hash_content(location):
                raise StageError(f"{location} changed while it was being read; run again")
        files = {
            path.relative_to(output).as_posix(): [*get_size_and_time(path), hash_file(path)]
            for path in list_files(output)
            if "__pycache__" not in path.parts
        }
        read_digests = {location: self._hash_tracked_path(location) for location in reads}
        record = {"files": files, "notes": notes, "reads": read_digests}
        (output / RECORD_FILE_NAME).write_text(json.dumps(record))
        directory = self._get_entry_directory(key, task if reads else None)
        directory.parent.mkdir(exist_ok=True)
        if directory.exists():
            directory.rename(output.with_name("output-replaced"))
        output.rename(directory)
        shutil.rmtree(output.parent, ignore_errors=True)
        return _create_entry(directory, key, record)

    def measure_usage(self) -> tuple[int, int]:
        """Return the entry count and the total size in bytes."""
        parts = (self.root / part for part in ("entries", "attempts", "digests"))
        byte_count = sum(path.stat().st_size for part in parts for path in list_files(part))
        return len(list(self.root.glob("entries/*"))), byte_count

    def remove_old_entries(self, older_than_days: float = 0) -> bool:
        """Remove old entries and checkpoints. While a run uses the cache, remove nothing and return False."""
        for marker in self.root.glob("locks/run-*"):
            try:
                self.create_lock(marker.name).acquire(timeout=0).lock.release()
            except Timeout:
                return False
        cutoff_time = time.time() - older_than_days * 86400
        for part in ("entries", "attempts", "digests", "locks"):
            for path in self.root.glob(f"{part}/*"):
                if _CACHE_FILE_NAME.fullmatch(path.name) and path.stat().st_mtime <= cutoff_time:
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        return True


def _create_entry(directory: Path, key: str, record: dict[str, Any]) -> CacheEntry:
    return CacheEntry(directory, hash_json([key, list(record["reads"].values())]), record["notes"])


def _read_json(path: Path) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except OSError, ValueError:
        return None
    return value if isinstance(value, dict) else None
