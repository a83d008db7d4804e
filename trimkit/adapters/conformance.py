"""Never executed: mypy checks through these assignments that each adapter module implements its protocol."""

from trimkit.adapters.file import provider as file_provider
from trimkit.adapters.keras import device as keras_device
from trimkit.adapters.keras import inspection as keras_inspection
from trimkit.adapters.keras import provider as keras_provider
from trimkit.adapters.keras.data_free import synthesis as keras_synthesis
from trimkit.adapters.keras.model import KerasModel
from trimkit.adapters.keras.pruning import channels as keras_channels
from trimkit.adapters.keras.pruning import kernels as keras_kernels
from trimkit.adapters.keras.pruning import layer_view as keras_layer_view
from trimkit.adapters.keras.quantization import framework_quantizer as keras_quantizer
from trimkit.adapters.keras.quantization import qat as keras_qat
from trimkit.adapters.keras.training import trainer as keras_trainer
from trimkit.adapters.protocols import (
    channels,
    device,
    framework_quantizer,
    kernels,
    native,
    provider,
    qat,
    reconstruction,
    synthesis,
    training,
)
from trimkit.adapters.torch import device as torch_device
from trimkit.adapters.torch import inspection as torch_inspection
from trimkit.adapters.torch import provider as torch_provider
from trimkit.adapters.torch.data_free import synthesis as torch_synthesis
from trimkit.adapters.torch.model import TorchModel
from trimkit.adapters.torch.pruning import channels as torch_channels
from trimkit.adapters.torch.pruning import kernels as torch_kernels
from trimkit.adapters.torch.pruning import layer_view as torch_layer_view
from trimkit.adapters.torch.quantization import framework_quantizer as torch_quantizer
from trimkit.adapters.torch.quantization import graph as torch_graph
from trimkit.adapters.torch.quantization import qat as torch_qat
from trimkit.adapters.torch.quantization import reconstruction as torch_reconstruction
from trimkit.adapters.torch.training import trainer as torch_trainer

FILE_PROVIDER: provider.ModelProvider = file_provider

KERAS_PROVIDER: provider.FrameworkProvider = keras_provider
KERAS_INSPECTION: native.NativeInspectionAdapter = keras_inspection
KERAS_DEVICE: device.DeviceAdapter = keras_device
KERAS_TRAINING: training.TrainingAdapter[KerasModel] = keras_trainer
KERAS_KERNELS: kernels.KernelAdapter[KerasModel] = keras_kernels
KERAS_CHANNELS: channels.ChannelAdapter[KerasModel] = keras_channels
KERAS_LAYER_VIEW: channels.LayerViewAdapter[KerasModel] = keras_layer_view
KERAS_QUANTIZER: framework_quantizer.FrameworkQuantizerAdapter = keras_quantizer
KERAS_QAT: qat.QatAdapter[KerasModel] = keras_qat
KERAS_SYNTHESIS: synthesis.SynthesisAdapter[KerasModel] = keras_synthesis

TORCH_PROVIDER: provider.FrameworkProvider = torch_provider
TORCH_INSPECTION: native.NativeInspectionAdapter = torch_inspection
TORCH_GRAPH: native.NativeGraphAdapter = torch_graph
TORCH_DEVICE: device.DeviceAdapter = torch_device
TORCH_TRAINING: training.TrainingAdapter[TorchModel] = torch_trainer
TORCH_KERNELS: kernels.KernelAdapter[TorchModel] = torch_kernels
TORCH_CHANNELS: channels.ChannelAdapter[TorchModel] = torch_channels
TORCH_LAYER_VIEW: channels.LayerViewAdapter[TorchModel] = torch_layer_view
TORCH_QUANTIZER: framework_quantizer.FrameworkQuantizerAdapter = torch_quantizer
TORCH_QAT: qat.QatAdapter[TorchModel] = torch_qat
TORCH_RECONSTRUCTION: reconstruction.ReconstructionAdapter[TorchModel] = torch_reconstruction
TORCH_SYNTHESIS: synthesis.LowBitSynthesisAdapter[TorchModel] = torch_synthesis
