"""The arguments of `icnjax.train` that wrote the runs in stored/format1/unfinished.

The stored checkpoints depend on these values, so they are explicit even where they are defaults.
"""

import flax.linen as nn
import numpy as np

import icnjax
from icnjax import methods, ops, samplers

CASES = ("scnn_cycle_clonal", "icn_method_custom_model", "chained_method_builtin_model")


class CustomModel(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, images, *, train):
        hidden = nn.Dense(self.width)(images.reshape(len(images), -1))
        hidden = nn.BatchNorm(use_running_average=not train, momentum=0.9)(hidden)
        return nn.Dense(10)(nn.relu(hidden))


def make_config(method="plain"):
    config = icnjax.configs.get("digits")
    config.update(method=method, rounds=2, precision="float32")
    config.data.train_size = 60
    config.model.name = "mlp"
    config.model.mlp.widths = (8,)
    config.train.update(batch_size=20, steps=40)
    config.scnn.update(examples=20, pool_size=40)
    config.clonal.pool_size = 4
    return config


def make_icn(sampler=None):
    return methods.icn(
        alpha=0.3,
        anchor=1.0,
        batch_size=8,
        weighting="equal",
        chains=10,
        pool_size=20,
        start="real",
        sampler=sampler or samplers.adam(step_size=0.02),
        max_steps=10,
        slots=10,
        stop="real",
        confidence=0.95,
        quantile=0.5,
    )


def make_scnn(rotation=15.0):
    affine = ops.OPERATIONS["affine"](
        rotation=rotation, zoom=0.1, stretch=0.1, shear=0.1, shift=0.05
    )
    return methods.scnn(
        operations={"affine": affine},
        edge="black",
        schedule="step",
        share=0.5,
        alpha=0.5,
        spread=1.0,
        max_steps=1,
        step_size=0.5,
        examples=20,
        pool_size=40,
    )


def make_negatives(seed=0):
    images = np.random.RandomState(seed).randint(0, 256, (30, 8, 8, 1)).astype(np.uint8)
    return methods.negatives(images=images, alpha=0.3, anchor=1.0, batch_size=8)


def make_train_arguments(case):
    if case == "scnn_cycle_clonal":
        config = make_config("scnn+clonal")
        config.scnn.schedule = "cycle"
        return {"config": config}
    if case == "icn_method_custom_model":
        return {"config": make_config(), "method": make_icn(), "model": CustomModel()}
    if case == "chained_method_builtin_model":
        method = methods.chain(
            methods.augment(padding=1, flip=False), make_scnn(), make_negatives()
        )
        model = icnjax.models.create("mlp", num_classes=10, widths=(8,), precision="float32")
        return {"config": make_config(), "method": method, "model": model}
    raise ValueError(f"Unknown case {case!r}.")
