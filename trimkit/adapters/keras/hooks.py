"""Temporarily intercepts the layer calls of a functional, nested or subclassed model."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

CallKey = tuple[int, int]
"""The layer's `id` and the number of its call within one forward pass."""


@dataclass
class LayerCall:
    """An intercepted call. A hook may modify `args` and `kwargs` before it calls `run`."""

    key: CallKey
    layer: Any
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]

    @property
    def input(self) -> Any:
        """The first positional argument, or None."""
        return self.args[0] if self.args else None

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


@contextmanager
def intercept_calls(layers: Iterable[Any], hook: Callable[[LayerCall], Any]) -> Iterator[None]:
    """Replace each call of `layers` with `hook`, for one forward pass. Contexts may be nested."""
    counts: Counter[int] = Counter()

    def call_hook(layer: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        counts[id(layer)] += 1
        return hook(LayerCall((id(layer), counts[id(layer)]), layer, function, list(args), kwargs))

    with ExitStack() as stack:
        for layer in {id(layer): layer for layer in layers}.values():
            attributes = vars(layer)  # Bypasses Keras's attribute tracking.
            if "call" in attributes:
                stack.callback(attributes.update, call=layer.call)
            else:
                stack.callback(attributes.pop, "call")
            attributes["call"] = partial(call_hook, layer, layer.call)
        yield


@contextmanager
def override_attribute(targets: Iterable[Any], attribute: str, value: Any) -> Iterator[None]:
    """Set `attribute` to `value` on all `targets` for the duration of the context."""
    with ExitStack() as stack:
        for target in targets:
            stack.callback(setattr, target, attribute, getattr(target, attribute))
            setattr(target, attribute, value)
        yield
