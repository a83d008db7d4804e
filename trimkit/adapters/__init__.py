"""Framework adapters, behind protocols. Only the modules inside an adapter's package import its framework."""

from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from itertools import accumulate
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The protocols import most of the package, which would slow down startup.
    from trimkit.adapters.protocols.channels import AttentionAdapter, ChannelAdapter, LayerViewAdapter
    from trimkit.adapters.protocols.device import DeviceAdapter
    from trimkit.adapters.protocols.framework_quantizer import FrameworkQuantizerAdapter
    from trimkit.adapters.protocols.huggingface import HuggingFaceAdapter
    from trimkit.adapters.protocols.kernels import KernelAdapter
    from trimkit.adapters.protocols.native import NativeGraphAdapter, NativeInspectionAdapter
    from trimkit.adapters.protocols.provider import FrameworkProvider, ModelProvider
    from trimkit.adapters.protocols.qat import QatAdapter
    from trimkit.adapters.protocols.reconstruction import ReconstructionAdapter
    from trimkit.adapters.protocols.synthesis import LowBitSynthesisAdapter, SynthesisAdapter
    from trimkit.adapters.protocols.training import TrainingAdapter


@dataclass(frozen=True)
class Framework:
    """An adapter's metadata, and one property per protocol that imports the implementing module on access."""

    name: str
    package: str
    formats: dict[str, str]
    """File suffix by format name. The first format is the default."""
    model_suffixes: tuple[str, ...]
    """Accepted suffixes of `model.file`; "/" denotes a directory."""
    weight_suffixes: tuple[str, ...] = ()
    hubs: tuple[str, ...] = ()
    """Accepted prefixes of `model.pretrained`."""
    top_level_modules: tuple[str, ...] = ()
    """Modules that identify user code or a model object as belonging to this framework."""
    libraries: tuple[str, ...] = ()
    """Distributions whose versions can change a result."""
    data_free_methods: tuple[str, ...] = ()
    can_quantize_native: bool = False
    """Whether the adapter implements `native_graph`."""
    quantizer_format: str | None = None
    """The format that `framework_quantizer` writes; None if the adapter does not implement it."""
    uses_any_visible_gpu: bool = False
    """Whether the framework selects a GPU by itself. Its CPU tasks then run in a worker that sees none."""
    extras: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By format or hub, the required module and the extra that installs it."""
    no_deps_packages: dict[str, str] = field(default_factory=dict)
    """By extra, the packages that pip cannot resolve and must install with `--no-deps`."""

    @property
    def can_train(self) -> bool:
        return self._has_module("training.trainer")

    @property
    def can_reconstruct(self) -> bool:
        return self._has_module("quantization.reconstruction")

    @property
    def can_prune_attention(self) -> bool:
        return self._has_module("pruning.attention")

    @property
    def can_use_gpu(self) -> bool:
        return self._has_module("device")

    def _has_module(self, name: str) -> bool:
        return all(map(find_spec, accumulate(name.split("."), "{}.{}".format, initial=self.package)))

    @property
    def provider(self) -> ModelProvider:
        return import_module(f"{self.package}.provider")

    @property
    def framework_provider(self) -> FrameworkProvider:
        return import_module(f"{self.package}.provider")

    @property
    def huggingface(self) -> HuggingFaceAdapter:
        return import_module(f"{self.package}.huggingface")

    @property
    def native_inspection(self) -> NativeInspectionAdapter:
        return import_module(f"{self.package}.inspection")

    @property
    def native_graph(self) -> NativeGraphAdapter:
        return import_module(f"{self.package}.quantization.graph")

    @property
    def framework_quantizer(self) -> FrameworkQuantizerAdapter:
        return import_module(f"{self.package}.quantization.framework_quantizer")

    @property
    def device(self) -> DeviceAdapter:
        return import_module(f"{self.package}.device")

    @property
    def training(self) -> TrainingAdapter:
        return import_module(f"{self.package}.training.trainer")

    @property
    def kernels(self) -> KernelAdapter:
        return import_module(f"{self.package}.pruning.kernels")

    @property
    def channels(self) -> ChannelAdapter:
        return import_module(f"{self.package}.pruning.channels")

    @property
    def attention(self) -> AttentionAdapter:
        return import_module(f"{self.package}.pruning.attention")

    @property
    def layer_view(self) -> LayerViewAdapter:
        return import_module(f"{self.package}.pruning.layer_view")

    @property
    def qat(self) -> QatAdapter:
        return import_module(f"{self.package}.quantization.qat")

    @property
    def reconstruction(self) -> ReconstructionAdapter:
        return import_module(f"{self.package}.quantization.reconstruction")

    @property
    def synthesis(self) -> SynthesisAdapter:
        return import_module(f"{self.package}.data_free.synthesis")

    @property
    def low_bit_synthesis(self) -> LowBitSynthesisAdapter:
        return import_module(f"{self.package}.data_free.synthesis")


@cache
def get_frameworks() -> dict[str, Framework]:
    """Return every installed adapter by name."""
    return {entry.name: entry.load() for entry in entry_points(group="trimkit.adapters")}
