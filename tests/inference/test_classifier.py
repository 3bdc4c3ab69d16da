import numpy as np

import icnjax


def test_compute_feature_outputs_matches_compute_image_outputs(trained_run_directory, digit_arrays):
    classifier = icnjax.load(trained_run_directory)
    images = digit_arrays["test_images"][:5]
    expected = classifier.compute_image_outputs(images, ("logits", "familiarity", "features"))
    outputs = classifier.compute_feature_outputs(expected["features"])
    assert set(outputs) == {"logits", "familiarity"}
    for name, values in outputs.items():
        np.testing.assert_allclose(values, expected[name], atol=1e-5)
