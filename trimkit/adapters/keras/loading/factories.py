"""Models built by the user's factory function."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trimkit.adapters.keras.backend import keras
from trimkit.adapters.keras.loading.keras2 import is_keras2_model
from trimkit.core import user_code
from trimkit.core.errors import InputError, summarize_error

_FACTORY_FILE = "factory.json"


@dataclass(frozen=True)
class KerasFactory:
    reference: str
    arguments: dict[str, Any]

    def __call__(self) -> Any:
        function = user_code.import_object(self.reference)
        keras.backend.clear_session(free_memory=False)  # Reset the counters of automatic layer names.
        try:
            network = function(**self.arguments)
        except Exception as error:
            raise InputError(
                f"{self.reference} failed: {type(error).__name__}: {summarize_error(error)}"
            ) from error
        if not isinstance(network, keras.Model) and not is_keras2_model(network):
            raise InputError(f"{self.reference} returned a {type(network).__name__}, not a keras.Model")
        return network

    def save(self, directory: Path) -> None:
        """Copy the factory's source files and arguments into `directory`."""
        for relative_path, source in user_code.find_source_files(self.reference).items():
            (directory / "code" / relative_path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, directory / "code" / relative_path)
        location, _, name = self.reference.rpartition(":")
        record = {"location": Path(location).name, "name": name, "arguments": self.arguments}
        (directory / _FACTORY_FILE).write_text(json.dumps(record))

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        if not (directory / _FACTORY_FILE).exists():
            return None
        record = json.loads((directory / _FACTORY_FILE).read_text())
        location, code_directory = record["location"], directory / "code"
        if location.endswith(".py"):
            location = code_directory / location
        elif code_directory.exists() and str(code_directory) not in sys.path:
            sys.path.insert(0, str(code_directory))
        return cls(f"{location}:{record['name']}", record["arguments"])
