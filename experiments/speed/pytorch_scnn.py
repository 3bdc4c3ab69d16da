"""SCNN's affine and elastic warps, its search and its network, in PyTorch."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from pytorch_workloads import RescaleInput, Setting
from timing import BenchmarkCase
from torch import nn
from torch.nn import functional


def make_warp(operations: dict, height: int, width: int, device: str = "cpu") -> Callable:
    """Return `warp(images, affine, controls)` for the `operations` section of a config."""
    affine_bounds, elastic = operations["affine"], operations["elastic"]
    shorter_side = min(height, width)
    bounds = [math.radians(affine_bounds["rotation"])]
    bounds += [affine_bounds[name] for name in ("zoom", "stretch", "shear", "shift", "shift")]
    parameter_scale = torch.tensor(bounds, device=device)
    grid_scale = torch.tensor([2 / width, 2 / height], device=device)

    def compute_smoothing_weights(pixel_count: int) -> torch.Tensor:
        knots = (torch.arange(elastic["knots"]) + 0.5) * pixel_count / elastic["knots"] - 0.5
        distances = (torch.arange(pixel_count)[:, None] - knots) / (elastic["sigma"] * shorter_side)
        return (-0.5 * distances**2).softmax(1).to(device)

    row_weights = compute_smoothing_weights(height) * elastic["shift"] * shorter_side
    column_weights = compute_smoothing_weights(width).T.contiguous()
    center = (np.array([height, width])[:, None, None] - 1) / 2
    pixels = torch.tensor(np.indices((height, width)) - center, dtype=torch.float32, device=device)

    def warp(images: torch.Tensor, affine: torch.Tensor, controls: torch.Tensor) -> torch.Tensor:
        angle, zoom, stretch, shear, shift_y, shift_x = (affine * parameter_scale).T
        cos, sin = angle.cos(), angle.sin()
        scale_y, scale_x = (zoom + stretch).exp(), (zoom - stretch).exp()
        x_terms = [scale_x * (sin + shear * cos), scale_x * (cos - shear * sin), shift_x * width]
        y_terms = [scale_y * cos, -scale_y * sin, shift_y * height]
        matrix = torch.stack(x_terms + y_terms, 1).view(-1, 2, 3) * grid_scale[:, None]
        points = (pixels + row_weights @ controls @ column_weights).flatten(2)
        grid = torch.baddbmm(matrix[..., 2:], matrix[..., :2], points)
        grid = grid.view(-1, 2, height, width).permute(0, 2, 3, 1)
        return functional.grid_sample(images, grid, align_corners=False).clamp(0, 1)

    return warp


def sample_parameters(
    operations: dict, image_count: int, device: str = "cpu"
) -> list[torch.Tensor]:
    """Return uniform affine parameters and elastic controls in [-1, 1]."""
    knot_count = operations["elastic"]["knots"]
    shapes = [(image_count, 6), (image_count, 2, knot_count, knot_count)]
    return [torch.empty(shape, device=device).uniform_(-1, 1) for shape in shapes]


def build_warp(
    setting: Setting, config: dict, images: np.ndarray, with_gradient: bool, repeat_count: int
) -> BenchmarkCase:
    """Return both warps of `images`, optionally with the gradient of their parameters."""
    inputs = setting.convert_images(images)
    parameters = sample_parameters(config["operations"], len(images))
    parameters = [tensor.requires_grad_(with_gradient) for tensor in parameters]
    warp = setting.compile_function(make_warp(config["operations"], *images.shape[1:3]))

    def step() -> None:
        warped = warp(inputs, *parameters)
        if with_gradient:
            torch.autograd.grad(warped, parameters, inputs)

    return setting.make_case(step, repeat_count)


def _create_scnn_cnn() -> nn.Module:
    layers: list[nn.Module] = [RescaleInput()]
    for in_channels, out_channels in itertools.pairwise((1, 64, 128, 256)):
        layers += [
            nn.Conv2d(in_channels, out_channels, 3, 1, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.MaxPool2d(2),
            nn.ReLU(inplace=True),
        ]
    head = [nn.Flatten(), nn.Linear(2304, 512), nn.ReLU(inplace=True), nn.Linear(512, 10)]
    return nn.Sequential(*layers, *head)


def build_scnn_step(
    setting: Setting, config: dict, images: np.ndarray, labels: np.ndarray, repeat_count: int
) -> BenchmarkCase:
    """Return one Polyak step of the transform search, followed by one update of `scnn_cnn`."""
    model = _create_scnn_cnn().to(setting.device, memory_format=setting.memory_format)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)
    inputs, targets = setting.convert_images(images), setting.convert_labels(labels)
    is_target = functional.one_hot(targets, 10).bool()
    warp = make_warp(config["operations"], *images.shape[1:3], setting.device)
    max_step_size = config["scnn"]["step_size"]

    def compute_logits(*parameters: torch.Tensor) -> torch.Tensor:
        warped = warp(inputs, *parameters).contiguous(memory_format=setting.memory_format)
        with setting.autocast():
            return model(warped).float()

    @setting.compile_function
    def compute_absolute_margins(*parameters: torch.Tensor) -> torch.Tensor:
        logits = compute_logits(*parameters)
        top_incorrect_logits = logits.masked_fill(is_target, -math.inf).amax(1)
        return ((logits * is_target).sum(1) - top_incorrect_logits).abs()

    @setting.compile_function
    def compute_loss(*parameters: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(compute_logits(*parameters), targets)

    @setting.compile_function
    def apply_polyak_step(parameters: list, gradients: list, margins: torch.Tensor) -> list:
        gradients = [gradient.flatten(1) for gradient in gradients]
        directions = [g * (g.square().mean(1, keepdim=True) + 1e-30).rsqrt() for g in gradients]
        slope = sum((g * d).sum(1) for g, d in zip(gradients, directions, strict=True))
        step_sizes = (margins / (slope + 1e-12)).clamp(max=max_step_size)[:, None]
        return [
            (tensor - (step_sizes * direction).view_as(tensor)).clamp(-1, 1)
            for tensor, direction in zip(parameters, directions, strict=True)
        ]

    def step() -> None:
        model.eval().requires_grad_(False)
        initial = sample_parameters(config["operations"], len(inputs), setting.device)
        differentiable = [tensor.detach().requires_grad_() for tensor in initial]
        margins = compute_absolute_margins(*differentiable)
        gradients = torch.autograd.grad(margins.sum(), differentiable)
        hard_parameters = apply_polyak_step(initial, list(gradients), margins.detach())

        model.train().requires_grad_(True)
        optimizer.zero_grad()
        compute_loss(*hard_parameters).backward()
        optimizer.step()

    return setting.make_case(step, repeat_count)
