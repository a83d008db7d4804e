"""The output directory. An index lists the files that trimkit wrote; no other file is modified."""

import contextlib
import filecmp
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trimkit.core.errors import InputError, StageError, summarize_error
from trimkit.core.files import write_atomically
from trimkit.pipeline.cache.store import get_size_and_time, hash_file

INDEX_FILE_NAME = ".trimkit-files.json"
LOG_SUFFIX = ".log"


def _get_file_stat(path: Path) -> list[int] | None:
    """Return the size and modification time of a regular file. trimkit writes no symbolic links."""
    return get_size_and_time(path) if path.is_file(follow_symlinks=False) else None


def _has_content(path: Path, content: bytes | Path) -> bool:
    if not (file_stat := _get_file_stat(path)):
        return False
    if isinstance(content, bytes):
        return path.read_bytes() == content
    return file_stat == _get_file_stat(content) or filecmp.cmp(content, path, shallow=False)


class OutputDirectory:
    def __init__(self, path: Path, inputs: Iterable[Path] = ()) -> None:
        """`inputs` are the run's input paths, which are kept even if an earlier run wrote them."""
        if path.exists(follow_symlinks=False) and not path.is_dir():
            raise InputError(f"the output directory {path} is a file")
        self.path, self._inputs, self._written = path, set[Path](), set[str]()
        self.backups: list[Path] = []
        """The backup paths of user-modified files that this run replaced."""
        self.add_inputs(inputs)
        self.load_index()

    def add_inputs(self, paths: Iterable[Path]) -> None:
        """Protect these files and directories from replacement and removal."""
        self._inputs.update(path.resolve() for path in paths)

    def load_index(self) -> None:
        """Read the file index, which another run may have changed.

        An entry is [size, modification time, SHA-256], or None if the content is unknown. Version 0.2.0
        stored no SHA-256.
        """
        try:
            self._file_index: dict[str, list[Any] | None] = dict(
                json.loads((self.path / INDEX_FILE_NAME).read_bytes())
            )
        except OSError, ValueError, TypeError:
            self._file_index = {}

    def check_no_conflicts(self, names: Iterable[str]) -> None:
        for name in names:
            target = self.path / name
            if input_path := self._find_input(target):
                action = "write into" if input_path.is_dir() else "overwrite"
                raise InputError(f"this run would {action} its own input, {input_path}; choose another --out")
            if conflict := self._find_conflict(name):
                raise InputError(f"{conflict} was not written by trimkit; move it, or choose another --out")

    def _find_input(self, target: Path) -> Path | None:
        """Return the input that is `target` or contains it."""
        resolved = target.resolve()
        return next((path for path in (resolved, *resolved.parents) if path in self._inputs), None)

    def _find_conflict(self, name: str) -> Path | None:
        """Return the user's file that occupies the path of `name` or of one of its parent directories."""
        target = self.path / name
        if target.exists(follow_symlinks=False) and name not in self._file_index:
            return target
        parents = (self.path / parent for parent in Path(name).parents)
        return next(
            (path for path in parents if path.exists(follow_symlinks=False) and not path.is_dir()), None
        )

    def register_files(self, names: Collection[str]) -> None:
        """List `names` with unknown content: existing files are renamed, not replaced, and never removed."""
        if set(names) - self._file_index.keys():
            self._file_index = dict.fromkeys(names) | self._file_index
            self._save_index()

    def create_logs(self, stems: Collection[str]) -> Path:
        """Create a log file per stem, and return their directory: the first without a conflicting file."""
        for index in itertools.count():
            directory = f"logs{index or ''}"
            names = [f"{directory}/{stem}{LOG_SUFFIX}" for stem in stems]
            is_input = (self.path / directory).resolve() in self._inputs
            if not is_input and not any(
                self._find_conflict(name) or (self.path / name).is_symlink() for name in names
            ):
                break
        self.register_files(names)
        with self._translate_os_errors():
            (self.path / directory).mkdir(exist_ok=True)
            for name in names:
                (self.path / name).touch()
        return self.path / directory

    def write_files(self, files: Mapping[str, bytes | Path]) -> None:
        self.check_no_conflicts(files)
        # Register first, so that a crash cannot leave an output that looks like a user's file.
        self.register_files(files)
        with self._translate_os_errors():
            for name, content in files.items():
                target, entry = self.path / name, self._file_index[name]
                if not _has_content(target, content):
                    self._back_up_if_modified(name)
                    write_atomically(target, content)
                elif entry and entry[:2] == _get_file_stat(target):
                    continue
                self._file_index[name] = [*(_get_file_stat(target) or ()), hash_file(target)]
        self._written.update(files)
        self._save_index()

    def _is_unmodified(self, name: str) -> bool:
        """Return whether `name` is a regular file with the content that the index records."""
        target, entry = self.path / name, self._file_index[name]
        if not entry or not (file_stat := _get_file_stat(target)):
            return False
        return entry[2] == hash_file(target) if len(entry) > 2 else entry == file_stat

    def _back_up_if_modified(self, name: str) -> None:
        target = self.path / name
        if target.exists(follow_symlinks=False) and not self._is_unmodified(name):
            backups = (target.with_name(f"{target.name}.edited{index or ''}") for index in itertools.count())
            backup = next(path for path in backups if not path.exists(follow_symlinks=False))
            self.backups.append(target.rename(backup))

    def format_backup_notes(self) -> list[str]:
        return [f"a file that was changed since the last run is kept as {path}" for path in self.backups]

    def remove_stale_files(self, names: Collection[str] | None = None) -> None:
        """Remove unmodified files that only an earlier run wrote. `names` restricts the candidates."""
        root = self.path.resolve()
        # A model's manifest and source directory have the same stem as the model.
        sidecar_prefixes = tuple(f"{path.parent / path.stem}." for path in self._inputs)
        for name in (
            self._file_index.keys() if names is None else self._file_index.keys() & names
        ) - self._written:
            target = (self.path / name).resolve()
            is_input = self._find_input(target) or str(target).startswith(sidecar_prefixes)
            if is_input or name.endswith(LOG_SUFFIX) or not target.is_relative_to(root):
                continue
            if self._is_unmodified(name):
                target.unlink()
                while (target := target.parent) != root and not any(target.iterdir()):
                    target.rmdir()
            del self._file_index[name]
        self._save_index()

    def _save_index(self) -> None:
        with self._translate_os_errors():
            write_atomically(self.path / INDEX_FILE_NAME, json.dumps(self._file_index).encode())

    @contextlib.contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        """Name the output directory: the `filename` of a failed copy is its source, which is in the cache."""
        try:
            yield
        except OSError as error:
            cause = error.strerror or summarize_error(error)
            raise StageError(
                f"cannot write to the output directory {self.path}: {cause}. "
                "Finished stages are kept; fix the cause or choose another --out, and run again."
            ) from error
