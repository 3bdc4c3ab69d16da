"""The training step and the sampler loop in PyTorch, in every setting that could be the fastest."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from timing import BenchmarkCase
from torch import nn
from torch.nn import functional


class Setting(NamedTuple):
    """One way to run a workload in PyTorch.

    Attributes:
        device: `cpu` or `cuda`.
        mode: `eager`; `compiled` by `torch.compile`; `graphs`, which adds its CUDA graphs of the
            network; or `captured`, which compiles a step and captures all of it in one CUDA graph.
        channels_last: Whether tensors are stored as NHWC.
        dtype: The dtype of convolutions and matrix products.
    """

    device: str
    mode: str
    channels_last: bool
    dtype: torch.dtype

    def __str__(self) -> str:
        layout = "NHWC" if self.channels_last else "NCHW"
        return f"PyTorch {self.mode} {layout} {str(self.dtype).removeprefix('torch.')}"

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def convert_images(self, images: np.ndarray) -> torch.Tensor:
        tensor = torch.tensor(images, device=self.device).permute(0, 3, 1, 2)
        return tensor.contiguous(memory_format=self.memory_format)

    def convert_labels(self, labels: np.ndarray) -> torch.Tensor:
        return torch.tensor(labels, device=self.device).long()

    def compile_function(self, function: Callable) -> Callable:
        if self.mode == "eager":
            return function
        if self.mode == "graphs":
            return torch.compile(function, mode="reduce-overhead", dynamic=False)
        return torch.compile(function)

    def capture_step(self, step: Callable[[], None]) -> Callable[[], None]:
        """Return a repeatable form of `step`, which must keep its inputs in the same tensors."""
        if self.mode != "captured" or self.device != "cuda":
            return step

        @functools.cache
        def get_graph() -> torch.cuda.CUDAGraph:
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            self.synchronize()
            with torch.cuda.stream(stream):
                for _ in range(3):  # compilation and autotuning cannot be captured
                    step()
            with torch.cuda.graph(graph, stream=stream):
                step()
            return graph

        return lambda: get_graph().replay()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, self.dtype == torch.bfloat16)

    def synchronize(self) -> None:
        getattr(torch, self.device).synchronize()

    def make_case(self, step: Callable[[], None], repeat_count: int) -> BenchmarkCase:
        """Return a case that calls `step` `repeat_count` times, and waits for the device."""
        captured_step = self.capture_step(step)

        def run() -> None:
            for _ in range(repeat_count):
                captured_step()
            self.synchronize()

        return BenchmarkCase(run, repeat_count)


def list_cpu_settings() -> list[Setting]:
    """Return the CPU settings. Only the faster dtype is compiled, because compilation is slow."""
    dtypes = [torch.float32]
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # emulated bfloat16 is many times slower
        dtypes.append(torch.bfloat16)
    settings = []
    for channels_last in (False, True):
        settings += [Setting("cpu", "eager", channels_last, dtype) for dtype in dtypes]
        settings.append(Setting("cpu", "compiled", channels_last, dtypes[-1]))
    return settings


def enable_fast_gpu_kernels() -> None:
    """Let cuDNN choose its fastest algorithms, and let matrix products use TF32."""
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")


class RescaleInput(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return 2 * images - 1


def create_icn_cnn() -> nn.Module:
    layers: list[nn.Module] = [RescaleInput()]
    for in_channels, out_channels in itertools.pairwise((1, 64, 128, 256, 512)):
        layers += [nn.Conv2d(in_channels, out_channels, 5, 2, 2), nn.LeakyReLU(0.2, inplace=True)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 10))


class PreActivationBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.added_channels = out_channels - in_channels
        stride = out_channels // in_channels
        self.residual = nn.Sequential(
            nn.BatchNorm2d(in_channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shortcut = x
        if self.added_channels:
            shortcut = functional.pad(x[..., ::2, ::2], (0, 0, 0, 0, 0, self.added_channels))
        return self.residual(x) + shortcut


def create_resnet32() -> nn.Module:
    widths = [16] * 6 + [32] * 5 + [64] * 5
    return nn.Sequential(
        RescaleInput(),
        nn.Conv2d(3, 16, 3, 1, 1, bias=False),
        *itertools.starmap(PreActivationBlock, itertools.pairwise(widths)),
        nn.BatchNorm2d(64),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


MODELS = {"icn_cnn": create_icn_cnn, "resnet32": create_resnet32}


def build_training_step(
    setting: Setting, model_name: str, images: np.ndarray, labels: np.ndarray, repeat_count: int
) -> BenchmarkCase:
    """Return the training step of one of `MODELS`."""
    return build_model_step(setting, MODELS[model_name](), images, labels, repeat_count)


def build_model_step(
    setting: Setting, model: nn.Module, images: np.ndarray, labels: np.ndarray, repeat_count: int
) -> BenchmarkCase:
    """Return a step of SGD with momentum on the cross-entropy of `model`."""
    model = model.to(setting.device, memory_format=setting.memory_format)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)
    inputs, targets = setting.convert_images(images), setting.convert_labels(labels)

    @setting.compile_function
    def compute_loss() -> torch.Tensor:
        with setting.autocast():
            return functional.cross_entropy(model(inputs), targets)

    def step() -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    return setting.make_case(step, repeat_count)


def build_input_gradient(
    setting: Setting, model_name: str, images: np.ndarray, labels: np.ndarray, repeat_count: int
) -> BenchmarkCase:
    """Return a step of gradient ascent on the images. The frozen weights are converted once."""
    model = MODELS[model_name]()
    model = model.to(setting.device, setting.dtype, memory_format=setting.memory_format)
    model.eval().requires_grad_(False)
    positions = setting.convert_images(images).requires_grad_()
    classes = setting.convert_labels(labels)[:, None]

    @setting.compile_function
    def sum_class_logits(inputs: torch.Tensor) -> torch.Tensor:
        return model(inputs.to(setting.dtype)).gather(1, classes).sum()

    def step() -> None:
        (gradient,) = torch.autograd.grad(sum_class_logits(positions), positions)
        positions.data.add_(gradient, alpha=0.01)

    return setting.make_case(step, repeat_count)
