"""A whole ICN round in PyTorch, starting from icnjax's weights, image buffer and batches."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from pytorch_workloads import Setting, create_icn_cnn
from timing import BenchmarkCase, WorkMetrics
from torch import nn
from torch.nn import functional

ADAM_BETA2 = 0.999
REFERENCE_IMAGE_COUNT = 256
MIN_GRAPH_CHAINS = 25
STEPS_PER_HOST_CHECK = 4

type LogitFunction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class RoundInputs(NamedTuple):
    """What a round starts from, as plain arrays and dictionaries.

    Attributes:
        config: The icnjax config as a dictionary.
        learning_rate: The constant learning rate of the round.
        params: The Flax parameters of `icn_cnn`.
        images: The training images, uint8 NHWC.
        labels: Their labels.
        batch_indices: Indices into `images` of shape (steps, batch size).
        negatives: The filled part of the image buffer, uint8 NHWC.
        negative_classes: The class of each negative.
    """

    config: dict
    learning_rate: float
    params: dict
    images: np.ndarray
    labels: np.ndarray
    batch_indices: np.ndarray
    negatives: np.ndarray
    negative_classes: np.ndarray


class Synthesis(NamedTuple):
    images: torch.Tensor
    has_reached: torch.Tensor
    steps: torch.Tensor


def _convert_network(params: dict, setting: Setting) -> nn.Module:
    model = create_icn_cnn()
    layers = [layer for layer in model if hasattr(layer, "weight")]
    for layer, name in zip(layers, sorted(params), strict=True):
        kernel = torch.tensor(params[name]["kernel"])
        if isinstance(layer, nn.Linear):  # Flax flattens NHWC, and PyTorch flattens NCHW
            kernel = kernel.reshape(2, 2, 512, 10)
        layer.weight.data = kernel.permute(3, 2, 0, 1).reshape(layer.weight.shape).contiguous()
        layer.bias.data = torch.tensor(params[name]["bias"])
    return model.to(setting.device, memory_format=setting.memory_format)


def _apply_adam(
    images: torch.Tensor,
    gradient: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    step: int | torch.Tensor,
    is_active: torch.Tensor,
    adam: dict,
) -> None:
    """Update the active `images` and the moments in place."""
    mean.lerp_(gradient, 1 - adam["beta1"])
    variance.mul_(ADAM_BETA2).addcmul_(gradient, gradient, value=1 - ADAM_BETA2)
    direction = mean / (variance / (1 - ADAM_BETA2**step)).sqrt_().add_(1e-8)
    step_size = adam["step_size"] / (1 - adam["beta1"] ** step)
    images.add_(direction * (step_size * is_active[:, None, None, None])).clamp_(0, 1)


def _make_compacting_synthesis(
    compute_logits: LogitFunction, classes: torch.Tensor, icn: dict, setting: Setting
) -> Callable[[torch.Tensor, torch.Tensor], Synthesis]:
    """Chains leave the batch as they finish: immediately, or by halves to keep few graph shapes."""

    def synthesize(images: torch.Tensor, threshold: torch.Tensor) -> Synthesis:
        results, targets = torch.empty_like(images), classes
        chain_ids = torch.arange(len(images), device=images.device)
        mean, variance = torch.zeros_like(images), torch.zeros_like(images)
        steps = torch.zeros_like(chain_ids)
        has_reached = torch.zeros_like(chain_ids, dtype=torch.bool)
        for step in range(1, icn["max_steps"] + 2):
            torch.compiler.cudagraph_mark_step_begin()
            logits = compute_logits(images.requires_grad_(), targets)
            is_active = logits.detach() <= threshold
            has_reached[chain_ids] = ~is_active
            active_count = int(is_active.sum())
            if step > icn["max_steps"] or not active_count:
                break
            (gradient,) = torch.autograd.grad(logits.sum(), images)
            steps[chain_ids] += is_active
            images = images.detach()
            _apply_adam(images, gradient, mean, variance, step, is_active, icn["samplers"]["adam"])
            batch_size = active_count
            if setting.mode == "graphs":
                batch_size = max(len(images) // 2, MIN_GRAPH_CHAINS)
            if active_count <= batch_size < len(images):
                results[chain_ids] = images
                kept = is_active.byte().topk(batch_size).indices
                images, mean, variance = images[kept], mean[kept], variance[kept]
                targets, chain_ids = targets[kept], chain_ids[kept]
        results[chain_ids] = images.detach()
        return Synthesis(results, has_reached, steps)

    return synthesize


def _make_captured_synthesis(
    compute_logits: LogitFunction, classes: torch.Tensor, icn: dict, setting: Setting
) -> Callable[[torch.Tensor, torch.Tensor], Synthesis]:
    """Finished chains stay in the batch, so a step is one CUDA graph and the host seldom waits."""
    images = setting.convert_images(np.zeros((len(classes), 28, 28, 1), np.float32))
    mean, variance = torch.zeros_like(images), torch.zeros_like(images)
    steps = torch.zeros_like(classes)
    is_active = torch.ones_like(classes, dtype=torch.bool)
    has_reached = torch.zeros_like(is_active)
    threshold, step = torch.zeros((), device=images.device), torch.zeros((), device=images.device)

    @setting.compile_function
    def update_chains(logits: torch.Tensor, gradient: torch.Tensor) -> None:
        step.add_(1)
        has_reached.copy_(logits > threshold)
        is_active.copy_(~has_reached & (step <= icn["max_steps"]))
        steps.add_(is_active)
        _apply_adam(images, gradient, mean, variance, step, is_active, icn["samplers"]["adam"])

    @setting.capture_step
    def step_chains() -> None:
        inputs = images.detach().requires_grad_()
        logits = compute_logits(inputs, classes)
        (gradient,) = torch.autograd.grad(logits.sum(), inputs)
        update_chains(logits.detach(), gradient)

    step_chains()  # the capture runs extra steps, which must not count

    def synthesize(initial_images: torch.Tensor, new_threshold: torch.Tensor) -> Synthesis:
        images.copy_(initial_images)
        threshold.copy_(new_threshold)
        for tensor in (mean, variance, steps, step):
            tensor.zero_()
        while True:
            for _ in range(STEPS_PER_HOST_CHECK):
                step_chains()
            if not is_active.any():
                return Synthesis(images, has_reached, steps)

    return synthesize


def build_icn_round(training: Setting, synthesis: Setting, inputs: RoundInputs) -> BenchmarkCase:
    """Return the training steps and the synthesis of one round, each in its own setting."""
    icn, device = inputs.config["icn"], training.device
    model = _convert_network(inputs.params, training)
    initial_weights = copy.deepcopy(model.state_dict())
    frozen_model = copy.deepcopy(model).to(synthesis.dtype, memory_format=synthesis.memory_format)
    frozen_model.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), inputs.learning_rate, momentum=0.9, fused=True)

    images = training.convert_images(inputs.images) / 255
    labels = training.convert_labels(inputs.labels)
    negatives = training.convert_images(inputs.negatives) / 255
    negative_classes = training.convert_labels(inputs.negative_classes)
    new_negatives = torch.empty(icn["chains"], *images.shape[1:], device=device)
    all_batch_indices = training.convert_labels(inputs.batch_indices)
    batch_indices = all_batch_indices[0].clone()
    real_count = len(batch_indices)

    @training.compile_function
    def compute_loss(batch: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        with training.autocast():
            logits = model(batch).float()
        class_logits = logits.gather(1, classes[:, None])
        task_loss = functional.cross_entropy(logits[:real_count], classes[:real_count])
        negative_loss = functional.softplus(class_logits[real_count:]).mean()
        anchor_loss = functional.softplus(-class_logits[:real_count]).mean()
        return (1 - icn["alpha"]) * task_loss + icn["alpha"] * (negative_loss + anchor_loss)

    @training.capture_step
    def train_step() -> None:
        negative_indices = torch.randint(len(negatives), (icn["batch_size"],), device=device)
        batch = torch.cat([images[batch_indices], negatives[negative_indices]])
        classes = torch.cat([labels[batch_indices], negative_classes[negative_indices]])
        optimizer.zero_grad()
        compute_loss(batch, classes).backward()
        clip_norm = inputs.config["optimizer"]["clip_norm"]
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm, foreach=True)
        optimizer.step()

    def compute_class_logits(batch: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        return frozen_model(batch.to(synthesis.dtype)).gather(1, classes[:, None])[:, 0].float()

    is_captured = synthesis.mode == "captured"
    make_synthesis = _make_captured_synthesis if is_captured else _make_compacting_synthesis
    chain_classes = torch.arange(icn["chains"], device=device) % 10
    synthesize = make_synthesis(
        synthesis.compile_function(compute_class_logits), chain_classes, icn, synthesis
    )

    def run() -> WorkMetrics:
        torch.manual_seed(0)
        model.load_state_dict(initial_weights)
        for state in optimizer.state.values():
            state["momentum_buffer"].zero_()
        for indices in all_batch_indices:
            batch_indices.copy_(indices)
            train_step()
        frozen_model.load_state_dict(model.state_dict())
        indices = torch.randint(len(labels), (REFERENCE_IMAGE_COUNT,), device=device)
        threshold = compute_class_logits(images[indices], labels[indices]).quantile(icn["quantile"])
        noise = (0.5 + 0.15 * torch.randn_like(new_negatives)).clamp(0, 1)
        result = synthesize(noise, threshold)
        new_negatives.copy_(result.images)
        return WorkMetrics(
            chain_success=round(result.has_reached.float().mean().item(), 2),
            chain_steps=round(result.steps.float().mean().item(), 2),
            chain_steps_max=int(result.steps.max()),
        )

    return BenchmarkCase(run)
