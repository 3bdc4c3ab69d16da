"""The PyTorch baseline for prediction from image files: a pretrained ResNet-18 and Pillow."""

import argparse
import copy
import csv
import functools
import itertools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

IMAGE_SIZE = 224
BATCH_SIZE = 10
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STDDEV = (0.229, 0.224, 0.225)
# The attribute names of each convolution and its BatchNorm. "0" and "1" are in `downsample`.
CONV_AND_NORM_NAMES = (("conv1", "bn1"), ("conv2", "bn2"), ("0", "1"))


class BasicBlock(nn.Module):
    """A residual block with timm's attribute names. It downsamples where the width doubles."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(in_channels, out_channels, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(out_channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        residual = self.bn1(self.conv1(x)).relu_()
        residual = self.bn2(self.conv2(residual))
        return (residual + self.downsample(x)).relu_()


class ResNet18Backbone(nn.Module):
    """Maps uint8 NHWC images to the average-pooled output of each residual block."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(BasicBlock(64, 64), BasicBlock(64, 64))
        self.layer2 = nn.Sequential(BasicBlock(64, 128), BasicBlock(128, 128))
        self.layer3 = nn.Sequential(BasicBlock(128, 256), BasicBlock(256, 256))
        self.layer4 = nn.Sequential(BasicBlock(256, 512), BasicBlock(512, 512))
        tensors = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        self.load_state_dict(
            {name: tensor for name, tensor in tensors.items() if not name.startswith("fc.")}
        )
        self.eval().to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        x = (images / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STDDEV)
        x = self.bn1(self.conv1(x.permute(0, 3, 1, 2))).relu_()
        x = functional.max_pool2d(x, 3, stride=2, padding=1)
        block_features = []
        for block in [*self.layer1, *self.layer2, *self.layer3, *self.layer4]:
            x = block(x)
            block_features.append(x.mean(dim=(2, 3)))
        return block_features


def fold_batch_norms(model: nn.Module) -> nn.Module:
    """Copy a model, with each BatchNorm folded into the preceding convolution."""
    model = copy.deepcopy(model)
    for module in list(model.modules()):
        for conv_name, norm_name in CONV_AND_NORM_NAMES:
            norm = getattr(module, norm_name, None)
            if isinstance(norm, nn.BatchNorm2d):
                fused_conv = nn.utils.fuse_conv_bn_eval(getattr(module, conv_name), norm)
                setattr(module, conv_name, fused_conv)
                setattr(module, norm_name, nn.Identity())
    return model.to(memory_format=torch.channels_last)


def read_image(path: Path, *, use_draft: bool) -> np.ndarray:
    """Read, resize and center-crop an image. `use_draft` decodes a JPEG at reduced resolution."""
    with Image.open(path) as image:
        if use_draft:
            image.draft(None, (2 * IMAGE_SIZE, 2 * IMAGE_SIZE))
        rgb_image = ImageOps.exif_transpose(image).convert("RGB")
        return np.asarray(ImageOps.fit(rgb_image, (IMAGE_SIZE, IMAGE_SIZE)))


def normalize_features(features: torch.Tensor) -> torch.Tensor:
    """Take the square root of one block's features, center them and scale them to unit length."""
    square_roots = (features + 1e-4).sqrt()
    return functional.normalize(square_roots - square_roots.mean(dim=1, keepdim=True))


def build_predictor(
    workdir: Path, *, use_compile: bool, use_draft: bool
) -> Callable[[list[Path]], np.ndarray]:
    """Build a function from image paths to the class probabilities of a `photos` run."""
    with np.load(workdir / "classifier.npz") as arrays:
        kernel = torch.tensor(arrays["variables/params/logits/kernel"])
        bias = torch.tensor(arrays["variables/params/logits/bias"])
        feature_mean = torch.tensor(arrays["variables/standard/centre"])
        feature_stddev = torch.tensor(arrays["variables/standard/spread"])
        temperature = float(arrays["temperature"])
    backbone = fold_batch_norms(ResNet18Backbone())
    if use_compile:
        backbone = torch.compile(backbone, options={"freezing": True})
    read = functools.partial(read_image, use_draft=use_draft)

    @torch.no_grad()
    def predict(paths: list[Path]) -> np.ndarray:
        probabilities = []
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            # Decoding does not overlap inference, because it would contend with PyTorch's
            # spinning threads and slow both down.
            for batch_paths in itertools.batched(paths, BATCH_SIZE, strict=False):
                images = torch.tensor(np.stack(list(pool.map(read, batch_paths))))
                features = torch.cat([normalize_features(x) for x in backbone(images)], dim=1)
                logits = (features - feature_mean) / feature_stddev @ kernel + bias
                probabilities.append((logits / temperature).softmax(dim=1))
        return torch.cat(probabilities).numpy()

    return predict


def main() -> None:
    """Print the path, class index and confidence of each image in a directory, as CSV."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("image_directory", type=Path)
    options = parser.parse_args()
    paths = sorted(options.image_directory.iterdir())
    probabilities = build_predictor(options.workdir, use_compile=False, use_draft=True)(paths)
    labels, confidences = probabilities.argmax(axis=1), probabilities.max(axis=1)
    csv.writer(sys.stdout).writerows(zip(paths, labels, confidences, strict=True))


if __name__ == "__main__":
    main()
