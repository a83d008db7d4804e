"""Optimizer steps for a PyTorch model, on batches that are already in memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

# The optimizer classes import torch._dynamo, which takes longer than training a small model.
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from trimkit.adapters.protocols.training import (
    BETA1,
    BETA2,
    EPSILON,
    InferenceFunction,
    StepBlock,
    TrainerSettings,
)
from trimkit.adapters.torch.device import DeviceRunner, move_network
from trimkit.adapters.torch.model import TorchModel
from trimkit.adapters.torch.pruning.kernels import get_affine_layers
from trimkit.adapters.torch.training.cuda_graph import CudaGraphStep, StepFunction
from trimkit.adapters.torch.training.losses import TORCH_OPERATIONS
from trimkit.adapters.torch.weights import get_kernel_parameters, to_tensor
from trimkit.algorithms.pruning.magnitude import PruningMasks
from trimkit.algorithms.training.losses import add_feature_loss, compute_total_loss
from trimkit.algorithms.training.muon import orthogonalize
from trimkit.core.errors import InputError
from trimkit.core.signature import InputArrays


@contextmanager
def open_trainer(model: TorchModel, settings: TrainerSettings) -> Iterator[TorchTrainer]:
    thread_count, was_autotuned = torch.get_num_threads(), torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = not settings.has_variable_sizes  # It times its kernels for each shape.
    if settings.step_cost == "tiny":
        # Even a tiny convolution benefits from a second thread.
        has_convolution = any(weight.ndim > 2 for weight in model.network.parameters())
        torch.set_num_threads(min(thread_count, 2 if has_convolution else 1))
    try:
        yield TorchTrainer(model, settings)
    finally:
        torch.set_num_threads(thread_count)
        torch.backends.cudnn.benchmark = was_autotuned
        model.network.zero_grad()
        move_network(model.network, torch.device("cpu"), torch.contiguous_format)
        model.network.eval()


class TorchTrainer:
    def __init__(self, model: TorchModel, settings: TrainerSettings) -> None:
        self.model, self.settings = model, settings
        self.runner = self._create_runner(model)
        self.device, self.uses_gpu = self.runner.device, self.runner.device.type == "cuda"
        self._run_step: StepFunction = self._compute_gradients
        # Seeding reallocates the dropout state of a cuDNN RNN, whose address a graph would retain.
        if self.uses_gpu and not (settings.has_variable_sizes or self.runner.is_recurrent):
            self._run_step = CudaGraphStep(self._compute_gradients, model.network)
        self.weights = [weight for weight in model.network.parameters() if weight.requires_grad]
        if not self.weights:
            raise InputError("the model has no trainable weights")
        moment_count = 1 if settings.optimizer == "sgd" else 2
        self.moments = [[torch.zeros_like(weight) for weight in self.weights] for _ in range(moment_count)]
        self.kernels = get_kernel_parameters(model.network)
        self.muon_scales = {id(self.kernels[name]): factor for name, factor in settings.muon_scales.items()}
        layers = get_affine_layers(model)
        self.scaled_weights = [
            (variable.parameter, self._to_tensor(scale))
            for name, scales in settings.channel_scales.items()
            for variable, scale in layers[name].broadcast_channels(scales)
        ]
        self.masks: dict[str, torch.Tensor] = {}

    def _create_runner(self, model: TorchModel) -> DeviceRunner:
        # Probabilities and regression values need more than the 8 significant bits of bfloat16.
        allow_bfloat16 = self.settings.step_cost == "large" and all(
            term.uses_logits and term.kind != "probabilities" for term in self.settings.loss_terms
        )
        # A tiny model's steps take less time than launching them on a GPU.
        prefers_cpu = self.settings.step_cost == "tiny"
        return DeviceRunner(model.signature, model.network.eval(), allow_bfloat16, prefers_cpu)

    def train_block(self, block: StepBlock) -> float:
        torch.manual_seed(block.seed)
        self.model.network.train()
        inputs = [self._to_tensor(array) for array in block.inputs]
        targets = [[self._to_tensor(array) for array in arrays] for arrays in block.targets]
        features = None if block.target_features is None else self._to_tensor(block.target_features)
        first_step = torch.tensor(float(block.first_step), device=self.device)
        loss_sum = torch.zeros((), device=self.device)
        for index, learning_rate in enumerate(block.learning_rates.tolist()):
            step_targets = [[tensor[index] for tensor in tensors] for tensors in targets]
            step_features = None if features is None else features[index]
            loss_sum += self._run_step(([tensor[index] for tensor in inputs], step_targets, step_features))
            with torch.no_grad():
                self._update_scaled_weights(first_step + index, learning_rate)
                self._apply_masks()
        return loss_sum.item() / len(block.learning_rates)

    def _compute_gradients(self, arguments: Any) -> torch.Tensor:
        (inputs, targets, features), network = arguments, self.model.network
        with _record_last_feature_map(network, is_enabled=features is not None) as feature_maps:
            outputs = self.runner(network, inputs, copies_inputs=False)
        loss = compute_total_loss(self.settings.loss_terms, outputs, targets, TORCH_OPERATIONS)
        if features is not None:
            loss = add_feature_loss(loss, feature_maps[0].movedim(1, -1).float(), features, torch)
        loss.backward()
        return loss.detach()

    def _update_scaled_weights(self, step: torch.Tensor, learning_rate: float) -> None:
        for weight, scale in self.scaled_weights:
            weight.div_(scale)
            if weight.grad is not None:
                weight.grad.mul_(scale)
        self._update_weights(step, learning_rate)
        for weight, scale in self.scaled_weights:
            weight.mul_(scale)

    def _update_weights(self, step: torch.Tensor, learning_rate: float) -> None:
        settings, entries = self.settings, []
        for weight, *moments in zip(self.weights, *self.moments, strict=True):
            gradient, weight.grad = weight.grad, None
            if gradient is None:
                continue
            if weight.ndim >= 2:
                self._apply_regularization(weight, gradient, learning_rate)
            if factor := self.muon_scales.get(id(weight)):
                momentum = moments[0].mul_(BETA1).add_(gradient)
                nesterov_momentum = gradient.add_(momentum, alpha=BETA1).flatten(1)
                update = orthogonalize(nesterov_momentum, nesterov_momentum.norm(), torch.t)
                weight.sub_(update.reshape(weight.shape), alpha=learning_rate * factor)
            else:
                entries.append((weight, gradient, *moments))
        if not entries:
            return
        tensors = map(list, zip(*entries, strict=True))
        options = {"lr": learning_rate, "fused": True, "weight_decay": 0.0, "maximize": False}
        if settings.optimizer == "sgd":
            sgd(*tensors, momentum=settings.momentum, dampening=0.0, nesterov=False, **options)
        else:
            steps = list(step.repeat(len(entries)).unbind())
            adam(*tensors, [], steps, beta1=BETA1, beta2=BETA2, eps=EPSILON, amsgrad=False, **options)

    def _apply_regularization(
        self, weight: torch.Tensor, gradient: torch.Tensor, learning_rate: float
    ) -> None:
        settings = self.settings
        if settings.l1:
            gradient.add_(weight.sign(), alpha=settings.l1)
        if settings.weight_decay and settings.optimizer == "adamw":
            weight.mul_(1 - learning_rate * settings.weight_decay)
        elif settings.weight_decay:
            gradient.add_(weight, alpha=settings.weight_decay)

    def _apply_masks(self) -> None:
        for name, is_pruned in self.masks.items():
            self.kernels[name].masked_fill_(is_pruned, 0)

    def _to_tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.require(array, requirements=("C", "W"))).to(self.device)

    def create_inference_function(self, model: TorchModel) -> InferenceFunction:
        runner = self.runner if model is self.model else self._create_runner(model)
        records_features = self.settings.step_cost != "tiny"

        @torch.no_grad()
        def infer(batch: InputArrays) -> tuple[list[np.ndarray], np.ndarray | None]:
            with _record_last_feature_map(model.network.eval(), records_features) as feature_maps:
                outputs = runner(model.network, runner.to_tensors(batch), copies_inputs=False)
            features = feature_maps[0].movedim(1, -1).float().cpu().numpy() if feature_maps else None
            return [output.float().cpu().numpy() for output in outputs], features

        return infer

    @torch.no_grad()
    def set_masks(self, masks: PruningMasks) -> None:
        self.masks = {name: to_tensor(~mask).to(self.device) for name, mask in masks.items()}
        self._apply_masks()

    def _list_state_tensors(self, include_optimizer: bool) -> list[torch.Tensor]:
        network = self.model.network
        moments = [moment for moments in self.moments for moment in moments] if include_optimizer else []
        return [*network.parameters(), *network.buffers(), *moments]

    def get_state(self, include_optimizer: bool) -> list[np.ndarray]:
        return [x.detach().cpu().numpy().copy() for x in self._list_state_tensors(include_optimizer)]

    @torch.no_grad()
    def set_state(self, state: list[np.ndarray]) -> None:
        for tensor, array in zip(self._list_state_tensors(include_optimizer=True), state, strict=False):
            tensor.copy_(torch.from_numpy(array))


@contextmanager
def _record_last_feature_map(network: torch.nn.Module, is_enabled: bool) -> Iterator[list[torch.Tensor]]:
    """Yield a list that holds the most recent spatial output of any module, or is empty."""
    feature_maps: list[torch.Tensor] = []

    def record_output(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.ndim == 4 and output.shape[2:] != (1, 1):
            feature_maps[:] = [output]

    with ExitStack() as hooks:
        for module in network.modules() if is_enabled else ():
            hooks.enter_context(module.register_forward_hook(record_output))
        yield feature_maps
