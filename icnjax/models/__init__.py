"""Flax Linen networks, called as `(images, *, train)` and split into `features` and `head`."""

import dataclasses
from typing import Any

import flax.linen as nn

from icnjax.errors import get_by_name
from icnjax.models import feedforward, inception
from icnjax.models.densenet import DenseNet
from icnjax.models.fractalnet import FractalNet
from icnjax.models.layers import Backbone, Conv
from icnjax.models.nas_cnn import NasCnn
from icnjax.models.residual import variants
from icnjax.models.residual.pretrained import PretrainedResNet18
from icnjax.models.segmentation import FacadeResNet, SegNet, SegResNet, Unet
from icnjax.models.small_networks import FashionCnn, IcnCnn, Mlp, ScnnCnn, SmallCnn, TanhCnn
from icnjax.models.xception import Xception

type ModelOption = Any
"""The JSON value of a model's field. Its type depends on the field."""

ZOO_MODELS: dict[str, type[Backbone]] = {
    "nin": feedforward.NetworkInNetwork,
    "vgg": feedforward.Vgg,
    "googlenet": inception.GoogLeNet,
    "bn_inception": inception.BnInception,
    "inception_v3": inception.InceptionV3,
    "prelu_net": feedforward.PreluNet,
    "highway": feedforward.Highway,
    "resnet": variants.ResNet,
    "inception_v4": inception.InceptionV4,
    "inception_resnet_v2": inception.InceptionResNetV2,
    "squeezenet": feedforward.SqueezeNet,
    "preact_resnet": variants.IdentityMappingResNet,
    "resnet_in_resnet": variants.ResNetInResNet,
    "stochastic_depth": variants.StochasticDepth,
    "swapout": variants.Swapout,
    "wide_resnet": variants.WideResNet,
    "fractalnet": FractalNet,
    "weighted_resnet": variants.WeightedResNet,
    "ror": variants.ResNetOfResNets,
    "densenet": DenseNet,
    "xception": Xception,
    "pyramidnet": variants.PyramidNet,
    "nas_cnn": NasCnn,
    "resnext": variants.ResNeXt,
    "pyramid_sepdrop": variants.PyramidSepDrop,
}
"""The model zoo: classic image classifiers of 2013 to 2016, in their forms for 32x32 images."""

MODELS: dict[str, type[Backbone]] = {
    "icn_cnn": IcnCnn,
    "resnet32": variants.PreActivationResNet,
    "scnn_cnn": ScnnCnn,
    "resnet18": variants.ResNet18,
    "small_cnn": SmallCnn,
    "tanh_cnn": TanhCnn,
    "fashion_cnn": FashionCnn,
    "pretrained_resnet18": PretrainedResNet18,
    "mlp": Mlp,
    "facade_resnet": FacadeResNet,
    "seg_resnet": SegResNet,
    "unet": Unet,
    "segnet": SegNet,
    **ZOO_MODELS,
}


def get_default_options(name: str) -> dict[str, ModelOption]:
    """Get the options of a model, which form its config section `model.NAME`.

    Args:
        name: A key of `MODELS`.

    Returns:
        The default of every field of the model's class, except the fields of `Backbone`.
    """
    common_field_names = {field.name for field in dataclasses.fields(Backbone)}
    return {
        field.name: field.default
        for field in dataclasses.fields(MODELS[name])
        if field.name not in common_field_names
    }


def create(name: str, *, num_classes: int, **options: ModelOption) -> nn.Module:
    """Create a model by name.

    Args:
        name: A key of `MODELS`. `icnjax list models` prints them.
        num_classes: The number of logits per image or pixel.
        **options: `precision` and the other fields of the model's class.

    Returns:
        An unbound Linen module, called as `(images, *, train)` on float arrays of shape
        (N, H, W, C) in [0, 1].

    Raises:
        UsageError: If `name` is unknown.
    """
    model_class = get_by_name("model", name, MODELS)
    return model_class(num_classes=num_classes, **options)


__all__ = ["MODELS", "Backbone", "Conv", "create"]
