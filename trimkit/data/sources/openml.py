"""Loads an OpenML table through scikit-learn's download cache."""

from dataclasses import replace

from sklearn.datasets import fetch_openml

from trimkit.core.errors import InputError, summarize_error
from trimkit.data.samples import SourceData
from trimkit.data.sources import SourceRequest
from trimkit.data.sources.table import build_table_source
from trimkit.data.tables.files import build_table


def read_source(request: SourceRequest) -> SourceData:
    options = request.options
    origin, version = f"OpenML data set {options.name or options.id}", options.version or "active"
    try:
        bunch = fetch_openml(
            options.name, version=version, data_id=options.id, as_frame=True, n_retries=1, delay=0.2
        )
    except OSError as error:
        raise InputError(
            f"cannot download {origin}; is this machine offline? ({summarize_error(error)}) "
            "A local copy can be read with `source: table`."
        ) from error
    except ValueError as error:
        raise InputError(f"cannot load {origin}: {summarize_error(error)}") from error
    if options.label is None and bunch.target_names:
        request = replace(request, options=options.model_copy(update={"label": list(bunch.target_names)}))
    return build_table_source({"train": build_table(bunch.frame, origin)}, request)
