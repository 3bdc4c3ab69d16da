"""Compare center-cropping, stretching and padding as ways to make a photo square.

Logistic regression is fitted to the pretrained ResNet-18's features of half of each dataset, and
scored on the other half. Every method is scored on the same random splits.
"""

import numpy as np
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from icnjax import configs
from icnjax.data.catalog.downloads import get_data_directory
from icnjax.inference.classifier import Classifier, ClassifierState
from icnjax.pipeline.builders import build_inference_augmentation, build_network

DATASET_NAMES = ("flowers", "clothing")
SIZE = (224, 224)
SPLIT_COUNT = 20
IMAGENET_MEAN_COLOR = (124, 116, 104)
RESIZE_FUNCTIONS = {
    "crop": lambda image: ImageOps.fit(image, SIZE),
    "stretch": lambda image: image.resize(SIZE),
    "pad": lambda image: ImageOps.pad(image, SIZE, color=IMAGENET_MEAN_COLOR),
}


def load_pretrained_classifier() -> Classifier:
    """Return the untrained classifier of the `photos` preset."""
    config = configs.get("photos")
    image_shape = (*SIZE, 3)
    network = build_network(config, 2, "float32", None)
    state = ClassifierState(
        variables=network.load_pretrained_variables(0, image_shape), real_logit=np.float32(0)
    )
    return Classifier(network, build_inference_augmentation(config), state, ("0", "1"), image_shape)


def main() -> None:
    """Print the mean and the standard deviation of the held-out accuracy over the splits."""
    classifier = load_pretrained_classifier()
    model = make_pipeline(StandardScaler(), LogisticRegression(alpha=10, max_iter=1000))
    splitter = StratifiedShuffleSplit(SPLIT_COUNT, test_size=0.5, random_state=0)
    for dataset_name in DATASET_NAMES:
        paths = sorted(get_data_directory(dataset_name).glob("*/*.jpg"))
        labels = [path.parent.name for path in paths]
        images = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths]
        for method, resize in RESIZE_FUNCTIONS.items():
            pixels = np.stack([resize(image) for image in images])
            features = classifier.compute_image_outputs(pixels, ("features",))["features"]
            accuracies = 100 * cross_val_score(model, features, labels, cv=splitter)
            print(f"{dataset_name} {method}: {accuracies.mean():.1f} ± {accuracies.std():.1f}%")


if __name__ == "__main__":
    main()
