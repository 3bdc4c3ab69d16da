"""Train a plain and an introspective classifier on scikit-learn's digits, and compare them."""

import json
import zlib
from pathlib import Path

import icnjax
from icnjax.configs.serialization import serialize_value


def main() -> None:
    """Train both classifiers, and print their test errors and the path of the report."""
    config = icnjax.configs.get("digits")
    # A run directory rejects a different config, so its name includes a checksum of the preset.
    checksum = zlib.crc32(json.dumps(serialize_value(config)).encode())
    demo_directory = Path(f"runs/demo-{checksum:08x}")
    test_errors = {}
    for method in ("plain", "icn"):
        config.method = method
        summary = icnjax.train(config, demo_directory / method)
        test_errors[method] = 1 - summary["test_accuracy"]
    for method, error in test_errors.items():
        print(f"{method:>6} test error: {error:.2%}")
    report_path = icnjax.report(demo_directory / "icn", demo_directory / "plain")
    print(f"report: {report_path.absolute()}")


if __name__ == "__main__":
    main()
