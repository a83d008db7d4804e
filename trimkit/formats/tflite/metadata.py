"""Copies a TFLite file's metadata entries and associated files to a rewritten file."""

import io
import zipfile

from ai_edge_litert import schema_py_generated as schema

_GRAPH_DEPENDENT_NAMES = {
    b"min_runtime_version",
    b"CONVERSION_METADATA",
    b"OfflineMemoryAllocation",
    b"model_control_dependencies",
    b"reduced_precision_support",
    b"debug_metadata",
    b"buffer_location",
}
"""Converter entries that describe the source's operators, tensors or buffers, and so become incorrect."""


def select_metadata(model: schema.ModelT) -> list[schema.MetadataT]:
    """Return the metadata entries that remain valid when the graph is rewritten."""
    return [entry for entry in model.metadata or [] if entry.name not in _GRAPH_DEPENDENT_NAMES]


def append_associated_files(content: bytes, source_content: bytes) -> bytes:
    """Return `content`, followed by the ZIP archive that follows the flatbuffer in `source_content`."""
    if not zipfile.is_zipfile(io.BytesIO(source_content)):
        return content
    stream = io.BytesIO(content)
    # The archive is rebuilt because its offsets count from the start of the file.
    with zipfile.ZipFile(io.BytesIO(source_content)) as source, zipfile.ZipFile(stream, "a") as target:
        for member in source.infolist():
            target.writestr(member, source.read(member))
    return stream.getvalue()
