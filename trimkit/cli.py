"""The `trimkit` command. Each subcommand imports what it needs when it is called."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import trimkit
from trimkit.core.errors import InputError, StageError, TrimkitError, summarize_error

if TYPE_CHECKING:
    from rich.console import Console

app = typer.Typer(
    help=trimkit.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 success; 1 a stage failed; 2 bad recipe, file or usage; 3 missed requirement.",
)

RecipeArgument = Annotated[
    Path | None, typer.Argument(help="A YAML recipe; by default, the only one in this directory.")
]
FileArgument = Annotated[Path, typer.Argument(help="An .onnx or .tflite file.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a recipe key. The value is YAML; null removes the key."
    ),
]
OutOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Output directory; default: runs/<name>.")
]
ForceOption = Annotated[bool, typer.Option("--force", help="Rerun tasks that are cached.")]
LabelOption = Annotated[
    list[str] | None,
    typer.Option(help="A table's label column: a name or a 0-based index. Repeat it for several targets."),
]
TextOption = Annotated[
    list[str] | None,
    typer.Option(help="A table's text column: a name or a 0-based index. Repeat it for pairs."),
]
TaskOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[OUTPUT=]TASK",
        help="classification, multi_label, regression, embedding or tensor. Repeat it for several outputs.",
    ),
]
MetricOption = Annotated[
    str | None, typer.Option(metavar="FILE.py:FUNCTION", help="Your own primary metric; higher is better.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_DATA_HELP = "A table, a .txt of lines, an .npz, a directory, or a YAML file with a `data` section."


def _create_console() -> Console:
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False)


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def _parse_task_option(values: list[str] | None) -> Any:
    """Convert the values of `--task` to the recipe key `task`: one task, or a mapping by output name."""
    if not values:
        return None
    pairs = [value.rpartition("=") for value in values]
    tasks = {output_name: task for output_name, _, task in pairs}
    if len(tasks) < len(pairs) or ("" in tasks and len(tasks) > 1):
        raise InputError(f"--task takes one TASK, or one OUTPUT=TASK per output, but got {', '.join(values)}")
    return tasks.get("", tasks)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"trimkit {trimkit.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    recipe: RecipeArgument = None,
    out: OutOption = None,
    settings: SetOption = None,
    force: ForceOption = False,
    jobs: Annotated[
        int, typer.Option(min=1, help="Tasks to run at once, with the cores divided between them.")
    ] = 1,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
) -> None:
    """Run a recipe."""
    from trimkit.api.templates import find_default_recipe

    trimkit.run(recipe or find_default_recipe(), out, settings or (), force=force, jobs=jobs, ray=ray)


@app.command()
def check(recipe: RecipeArgument = None, settings: SetOption = None) -> None:
    """Validate a recipe, and print its stage graph with what is cached."""
    from trimkit.api.templates import find_default_recipe
    from trimkit.pipeline.output.preview import build_preview
    from trimkit.pipeline.recipe.document import RecipeDocument

    document = RecipeDocument.from_file(recipe or find_default_recipe()).with_settings(settings or ())
    _create_console().print(build_preview(document))


@app.command()
def init(
    template: Annotated[str, typer.Argument(help="A recipe of configs/, by name.")] = "quickstart",
) -> None:
    """Write a commented recipe into the current directory."""
    from trimkit.api.templates import write_template

    path = write_template(template)
    print(f"Wrote {path}. Run it with: trimkit run {path}")


@app.command()
def compress(
    model: Annotated[
        str, typer.Argument(help="A model file, a name such as timm:resnet18, or file.py:function.")
    ],
    data: Annotated[Path | None, typer.Option(help=_DATA_HELP)] = None,
    label: LabelOption = None,
    text: TextOption = None,
    task: TaskOption = None,
    metric: MetricOption = None,
    formats: Annotated[
        list[str] | None,
        typer.Option("--format", help="onnx, tflite, native or huggingface; may be repeated."),
    ] = None,
    max_drop: Annotated[
        float | None,
        typer.Option(
            metavar="POINTS", help="Search for the fastest file within this drop of the primary metric."
        ),
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(help="The time limit of the command with --max-drop; default: 10.")
    ] = None,
    no_prune: Annotated[bool, typer.Option("--no-prune", help="With --max-drop, only quantize.")] = False,
    target: Annotated[
        str | None, typer.Option(help="cpu, portable, tflite_micro or ethos_u: where the file will run.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="auto, cpu or cuda: where the methods that need gradients run.")
    ] = None,
    settings: SetOption = None,
    out: OutOption = None,
    force: ForceOption = False,
) -> None:
    """Quantize, export and evaluate a model, with no recipe."""
    trimkit.compress(
        model,
        data,
        label=label,
        text=text,
        task=_parse_task_option(task),
        metric=metric,
        format=",".join(formats or ()),
        max_drop=max_drop,
        minutes=minutes,
        no_prune=no_prune,
        target=cast(Any, target),  # The recipe's schema validates both.
        device=cast(Any, device),
        settings=settings or (),
        out=out,
        force=force,
    )


@app.command()
def evaluate(
    files: Annotated[
        list[Path], typer.Argument(help="ONNX or TFLite files. Later ones are compared with the first.")
    ],
    data: Annotated[Path | None, typer.Option(help=_DATA_HELP)] = None,
    label: LabelOption = None,
    text: TextOption = None,
    task: TaskOption = None,
    metric: MetricOption = None,
    settings: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score and time ONNX or TFLite files."""
    from trimkit.report.table import print_table

    results: Any = trimkit.evaluate(
        files,
        data,
        label=label,
        text=text,
        task=_parse_task_option(task),
        metric=metric,
        settings=settings or (),
    )
    if as_json:
        return _print_json(results)
    print_table(results, _create_console())
    sample_counts = dict.fromkeys(f"{artifact['test_samples']:,}" for artifact in results["artifacts"])
    if data:
        print(f"Scored on {' and '.join(sample_counts)} samples.")
    for artifact in results["artifacts"]:
        for note in artifact["notes"]:
            _print_to_stderr(f"note: {artifact['path']}: {note}")


@app.command()
def predict(
    file: FileArgument,
    raw: Annotated[
        str,
        typer.Argument(
            metavar="INPUT", help="A table, an .npz, an image, an image directory, a .txt or a text."
        ),
    ],
    second_text: Annotated[str | None, typer.Argument(help="The second member of a pair of texts.")] = None,
    text: TextOption = None,
    task: TaskOption = None,
) -> None:
    """Print the class, the probabilities or the values of each raw sample, as CSV."""
    predictor = trimkit.load(file, _parse_task_option(task))
    if not predictor.manifest:
        note = f"note: there is no manifest {file}.json, so input is not preprocessed"
        _print_to_stderr(f"{note}, and classes are numbered" if task else f"{note}; `--task` sets the task")
    # Unlike `Path.exists`, this accepts a text that is too long for a file name.
    source = Path(raw) if os.path.exists(raw) else raw  # noqa: PTH110
    predictor.write_csv(source if second_text is None else (raw, second_text), sys.stdout, text)


@app.command()
def inspect(file: FileArgument, as_json: JsonOption = False) -> None:
    """Show a file's inputs, size and sparsity, and which layers run in integers."""
    from trimkit.report.inspection import print_inspection

    info = trimkit.inspect(file)
    _print_json(info) if as_json else print_inspection(info, _create_console())


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="Output directories of runs.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Output directory.")] = Path("runs/compare"),
) -> None:
    """Merge several runs into one table and one report."""
    from trimkit.api.compare import write_comparison
    from trimkit.api.notes import capture_notes
    from trimkit.report.table import print_table

    with capture_notes(lambda note: _print_to_stderr(f"note: {note}")):
        merged = write_comparison(runs, out)
    for artifact in merged["artifacts"]:
        artifact["path"] = os.path.relpath(out.resolve() / artifact["path"])
    print_table(merged, _create_console())
    print(f"The report is {out / 'report.html'}")


@app.command()
def cache(
    clean: Annotated[bool, typer.Option("--clean", help="Remove finished stages and checkpoints.")] = False,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", min=0, help="With --clean: keep what is newer.")
    ] = None,
) -> None:
    """Show the cache's size, or clean it."""
    from trimkit.pipeline.cache.store import Cache
    from trimkit.report.columns import format_size

    store = Cache()
    if older_than is not None and not clean:
        raise InputError("--older-than needs --clean")
    if clean and not store.remove_old_entries(older_than or 0):
        raise StageError("a run is using the cache; clean it after that run has ended")
    entry_count, size = store.measure_usage()
    print(f"{store.root}: {entry_count} entries, {format_size(size)}")


def _print_to_stderr(message: str) -> None:
    from trimkit.report.escaping import escape_unprintable

    print("\n".join(map(escape_unprintable, message.splitlines())), file=sys.stderr)


def _raise_interrupt(signal_number: int, _: object) -> None:
    # Typer would turn KeyboardInterrupt into a silent exit.
    raise _SignalInterrupt(signal_number)


class _SignalInterrupt(BaseException):
    pass


def _run_command() -> None:
    """Run the command with SIGINT and SIGTERM raising `_SignalInterrupt`, and then restore their handlers."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        for signal_number in handlers:
            signal.signal(signal_number, _raise_interrupt)
        app(prog_name="trimkit")
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)


def main() -> None:
    try:
        _run_command()
    except _SignalInterrupt as interrupt:
        _print_to_stderr("stopped. Finished stages are kept; the same command resumes the run.")
        sys.exit(128 + interrupt.args[0])
    except TrimkitError as error:
        _print_to_stderr(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        reason = error.strerror or summarize_error(error)
        _print_to_stderr(f"error: cannot use {error.filename or 'a file'}: {reason}")
        sys.exit(InputError.exit_status)
    except Exception as error:
        if os.environ.get("TRIMKIT_DEBUG"):
            raise
        reason = f"{type(error).__name__}: {summarize_error(error)}"
        _print_to_stderr(f"error: {reason} (TRIMKIT_DEBUG=1 shows the traceback)")
        sys.exit(StageError.exit_status)
