"""Named datasets: bundled, downloaded, or prepared by tensorflow-datasets."""
