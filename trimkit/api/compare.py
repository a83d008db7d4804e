"""`trimkit compare`: writes the merged results of several runs, and their report."""

from pathlib import Path
from tempfile import TemporaryDirectory

from trimkit.core import progress
from trimkit.core.results import Results
from trimkit.pipeline.output.artifacts import encode_json
from trimkit.pipeline.output.directory import INDEX_FILE_NAME, OutputDirectory
from trimkit.report.compare import compare_runs
from trimkit.report.page import REPORT_FILE_NAMES, write_report


def write_comparison(run_directories: list[Path], output_directory: Path) -> Results:
    """Write the merged results.json and its report. Model files stay in their runs' directories."""
    merged = compare_runs(run_directories, output_directory)
    output = OutputDirectory(output_directory)
    file_names = ["results.json", *REPORT_FILE_NAMES]
    if (output_directory / "results.json").exists() and not (output_directory / INDEX_FILE_NAME).exists():
        output.register_files(file_names)  # Version 0.2.0 wrote comparisons without a file index.
    # Relative paths in `merged` start with "..", which resolves only from an existing directory.
    output_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as staging_directory:
        write_report(merged, output_directory, Path(staging_directory))
        report_files = {path.name: path for path in Path(staging_directory).iterdir()}
        output.write_files({"results.json": encode_json(merged), **report_files})
    output.remove_stale_files(file_names)
    for note in output.format_backup_notes():
        progress.add_note(note)
    return merged
