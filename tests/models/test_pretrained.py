import functools
import hashlib
import http.server
import threading

import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

from icnjax import models, tasks
from icnjax.errors import UsageError
from icnjax.models.residual import pretrained
from icnjax.storage.files import write_bytes_atomically


def create_network(weights, **options):
    options = {"widths": (8, 16), "units": 1, "precision": "float32", **options}
    model = models.create("pretrained_resnet18", num_classes=2, weights=str(weights), **options)
    return tasks.Network(model, tasks.softmax(2))


def compute_reference_features(tensors, images):
    """Computes the last stage's pooled output in NumPy, with PyTorch's layout and padding."""

    def extract_windows(x, size, stride, fill_value=0):
        padding = (size // 2, size // 2)
        x = np.pad(x, [(0, 0), (0, 0), padding, padding], constant_values=fill_value)
        return sliding_window_view(x, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]

    def apply_conv_norm(x, conv_name, norm_name, stride=1):
        kernel = tensors[f"{conv_name}.weight"]
        x = np.einsum("nchwij,ocij->nohw", extract_windows(x, kernel.shape[-1], stride), kernel)
        mean, variance, scale, bias = (
            tensors[f"{norm_name}.{parameter}"][:, None, None]
            for parameter in ("running_mean", "running_var", "weight", "bias")
        )
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + bias

    x = ((images - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(0, 3, 1, 2)
    x = apply_conv_norm(x, "conv1", "bn1", stride=2).clip(0)
    x = extract_windows(x, size=3, stride=2, fill_value=-np.inf).max((-1, -2))
    for block, stride in (("layer1.0", 1), ("layer2.0", 2)):
        branch = apply_conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride).clip(0)
        branch = apply_conv_norm(branch, f"{block}.conv2", f"{block}.bn2")
        if stride > 1:
            x = apply_conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + branch).clip(0)
    return x.mean((2, 3))


def test_pretrained_resnet18_matches_numpy_reference(small_weights_path):
    images = np.random.default_rng(0).random((2, 22, 27, 3), np.float32)
    model = create_network(small_weights_path).model
    compute_pooled_outputs = jax.jit(
        functools.partial(model.apply, method="compute_pooled_outputs")
    )
    features = compute_pooled_outputs(model.load_pretrained_variables(), images)[-1]
    expected = compute_reference_features(load_file(small_weights_path), images)
    np.testing.assert_allclose(features, expected, atol=1e-4)


def test_pretrained_resnet18_has_the_published_parameter_count():
    network = tasks.Network(models.create("pretrained_resnet18", num_classes=2), tasks.softmax(2))
    shapes = jax.eval_shape(lambda key: network.init(key, (32, 32, 3)), jax.random.key(0))
    imagenet_head_count = 513_000
    frozen_count = sum(leaf.size for leaf in jax.tree.leaves(shapes["frozen"]))
    assert frozen_count == 11_689_512 - imagenet_head_count


@pytest.mark.parametrize(
    ("tuned_stages", "trainable_layers"),
    [(0, []), (1, ["stage1_unit0"]), (3, ["stage0_unit0", "stage1_unit0", "stem", "stem_norm"])],
)
def test_tuned_stages_selects_trainable_layers(small_weights_path, tuned_stages, trainable_layers):
    network = create_network(small_weights_path, tuned_stages=tuned_stages)
    variables = network.load_pretrained_variables(0, (16, 16, 3))
    assert sorted(variables["params"]) == ["logits", *trainable_layers]
    assert network.is_frozen(variables) == (tuned_stages == 0)


def test_load_pretrained_variables_rejects_mismatched_weights(small_weights_path):
    network = create_network(small_weights_path, widths=(8, 12))
    with pytest.raises(UsageError, match="do not match the model"):
        network.load_pretrained_variables(0, (16, 16, 3))


def test_load_pretrained_variables_names_a_missing_file(tmp_path):
    network = create_network(tmp_path / "missing.safetensors")
    with pytest.raises(UsageError, match=r"missing\.safetensors"):
        network.load_pretrained_variables(0, (16, 16, 3))


def test_pretrained_variables_downloads_from_hub_once(small_weights_path, tmp_path, monkeypatch):
    from huggingface_hub import constants

    content = small_weights_path.read_bytes()
    requested_paths = []

    class HubRequestHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", "b" * 40)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    model = create_network("someone/tiny").model
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        downloaded = model.load_pretrained_variables()
        server.shutdown()
    cached = model.load_pretrained_variables()
    assert "/someone/tiny/resolve/main/model.safetensors" in requested_paths
    assert downloaded["params"]["stem"]["kernel"].shape == cached["params"]["stem"]["kernel"].shape


@pytest.mark.parametrize(
    ("weights", "is_same_file_cached", "expected_revisions"),
    [
        ("timm/resnet18.a1_in1k", False, ["491b427b45c94c7fb0e78b5474cc919aff584bbf"]),
        ("timm/resnet18.a1_in1k", True, []),
        ("timm/resnet18.a1_in1k@v2", True, ["v2"]),
        ("timm/resnet18.a1_in1k@main", False, []),
    ],
)
def test_pretrained_variables_come_from_the_pinned_revision(
    small_weights_path, tmp_path, monkeypatch, weights, is_same_file_cached, expected_revisions
):
    import huggingface_hub

    content = small_weights_path.read_bytes()
    repository_directory = tmp_path / "models--timm--resnet18.a1_in1k"
    main_commit = "a" * 40
    write_bytes_atomically(repository_directory / "refs/main", main_commit.encode())
    snapshot_directory = repository_directory / "snapshots" / main_commit
    write_bytes_atomically(snapshot_directory / "model.safetensors", content)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    if is_same_file_cached:
        digest = hashlib.sha256(content).hexdigest()
        monkeypatch.setattr(pretrained, "_DEFAULT_WEIGHTS_SHA256", digest)
    downloaded_revisions = []

    def download(repository, file_name, revision):
        downloaded_revisions.append(revision)
        return small_weights_path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert "stem" in create_network(weights).model.load_pretrained_variables()["params"]
    assert downloaded_revisions == expected_revisions
