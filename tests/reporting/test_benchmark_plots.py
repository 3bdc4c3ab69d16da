import io

import numpy as np
from PIL import Image

from icnjax.reporting.benchmark_plots import plot_sweep


def test_plot_sweep_does_not_clip_axis_label_beside_long_names():
    row = {
        "name": "method=augment+scnn+cutmix+smooth, with a long description",
        "errors": {0: 1.0, 1: 2.0},
        "mean": 1.5,
        "deviation": 0.7,
        "failed": [2],
    }
    png = plot_sweep([row], "Validation 100 - mean AP (%)")
    pixels = np.asarray(Image.open(io.BytesIO(png)).convert("L"))
    assert pixels.min() < 128
    assert (pixels[:, :4] == 255).all()
    assert (pixels[:, -4:] == 255).all()
