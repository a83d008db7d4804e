"""User-facing exceptions, each with an exit status."""

from typing import Any


class TrimkitError(Exception):
    """The base class of errors that the CLI prints without a traceback."""

    exit_status = 1
    run: Any = None
    """The `Run` with the files that were written despite the error, if any."""


class StageError(TrimkitError):
    """A stage failed."""


class RuntimeRejectionError(StageError):
    """A runtime cannot load or run a file that trimkit wrote."""


class InputError(TrimkitError):
    """A recipe, an input file or an argument is invalid."""

    exit_status = 2


class ShapeError(InputError):
    """The data does not match the model's input shape. Callers may re-raise `cause` with other `advice`."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause} {advice}".strip())
        self.cause = cause


class RequirementError(TrimkitError):
    """All tasks succeeded, but a file violates a `require` limit."""

    exit_status = 3


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`, truncated for quoting in another message."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:400] if lines else type(error).__name__
