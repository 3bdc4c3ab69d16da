"""The rows of each table of Jin, Lazarow and Tu (2017), with the paper's test errors."""

from typing import NamedTuple


class RowSpec(NamedTuple):
    """One row of a table.

    Attributes:
        overrides: Space-separated FIELD=VALUE overrides, applied after those of the size.
        paper_error: The paper's test error in percent, or None if it has no such row.
        baseline: "dcgan" or "gdl" to train on that model's negatives, "dbn" or "conv_dbn" to train
            a deep belief network instead of an icnjax model, or "" for neither.
    """

    overrides: str
    paper_error: float | None = None
    baseline: str = ""


class SizeSpec(NamedTuple):
    """A preset and the overrides that all rows of a table share."""

    preset: str
    overrides: str = ""


class TableSpec(NamedTuple):
    """A table's config at the size for two cores and at the paper's size, and its rows by name."""

    small: SizeSpec
    full: SizeSpec
    rows: dict[str, RowSpec]


SMALL_MNIST = SizeSpec("icn_small")
FULL_MNIST = SizeSpec("icn_mnist")
SHORT_RESNET_OVERRIDES = (
    "data.train_size=5000 rounds=20 train.epochs=1 optimizer.cosine_rounds=20 "
    "optimizer.drop_rounds= optimizer.warmup_rounds=1 optimizer.weight_decay=1e-3 "
    "train.batch_size=64 icn.chains=50 icn.max_steps=50 icn.start=real icn.weighting=equal"
)
SHORT_MNIST_OVERRIDES = (
    "precision=auto data.validation_fraction=0 rounds=40 optimizer.cosine_rounds=40 "
    "optimizer.name=muon optimizer.weight_decay=0.1 optimizer.drop_rounds= "
    "optimizer.warmup_rounds=1 icn.start=real icn.weighting=equal icn.grain=0.15 "
    "icn.max_steps=30 icn.samplers.adam.step_size=0.04"
)
SHORT_OVERRIDES_BY_MODEL = {
    "icn_cnn": "train.epochs=0.2 train.batch_size=256 optimizer.learning_rate=0.003 "
    "icn.alpha=0.1 icn.stop=positive icn.batch_size=32",
    "resnet32": "train.epochs=0.11 optimizer.learning_rate=0.004 "
    "icn.alpha=0.2 icn.quantile=0.25 icn.chains=100",
}
MUON_RESNET_OVERRIDES = (
    "rounds=12 optimizer.cosine_rounds=12 optimizer.drop_rounds= optimizer.warmup_rounds=1 "
    "optimizer.name=muon optimizer.learning_rate=0.004 optimizer.weight_decay=0.1 train.steps=80 "
    "train.batch_size=32 icn.start=real icn.weighting=equal icn.max_steps=30 icn.batch_size=8 "
    "icn.chains=50"
)
FIXED_NEGATIVES = "method=negatives negatives.by_class=true"
INPUT_NOISE = "icn.grain=0.15"
EQUATION_9 = "icn.anchor=0 icn.start=noise icn.stop=confident"

# The paper's table 2: (softmax, one-vs-all) errors for each stopping criterion and sampler.
SAMPLING_PAPER_ERRORS = {
    ("positive", "adam"): (0.72, 0.81),
    ("positive", "langevin"): (0.72, 0.80),
    ("confident", "adam"): (0.72, 0.78),
    ("confident", "langevin"): (0.74, 0.78),
    ("steps", "adam"): (0.75, 0.81),
    ("steps", "langevin"): (0.73, 0.80),
}
# The paper's softmax errors on all of MNIST.
MNIST_PAPER_ERRORS = {
    "icn_cnn": {"plain": 0.77, "icn": 0.72},
    "resnet32": {"plain": 0.50, "icn": 0.47},
}
# Steps per round of figure 3 at the small size. None keeps the preset's schedule.
STEPS_BY_LABEL_COUNT = {500: None, 2000: 48, 10_000: 96, 55_000: 192}

type ErrorPair = tuple[float, float]
"""The paper's errors for the softmax task and the one-vs-all task."""


def build_task_rows(name: str, overrides: str, paper_errors: ErrorPair) -> dict[str, RowSpec]:
    """Build the softmax row and the one-vs-all row of a method."""
    return {
        f"{name}, {task}": RowSpec(f"{overrides} task={task}", paper_error)
        for task, paper_error in zip(("softmax", "one_vs_all"), paper_errors, strict=True)
    }


def build_negatives_rows() -> dict[str, RowSpec]:
    """Build table 1: ICN beside the baselines and the other sources of negatives."""
    return {
        **build_task_rows("plain", "method=plain", (0.77, 0.87)),
        "smooth, softmax": RowSpec("method=smooth", 0.69),
        "dbn": RowSpec("", 1.11, baseline="dbn"),
        "gdl, one_vs_all": RowSpec(f"{FIXED_NEGATIVES} task=one_vs_all", 0.85, baseline="gdl"),
        "dcgan, one_vs_all": RowSpec(f"{FIXED_NEGATIVES} task=one_vs_all", 0.84, baseline="dcgan"),
        **build_task_rows("noise", "method=noise", (0.77, 0.89)),
        "equation 9, softmax": RowSpec(EQUATION_9, 0.72),
        **build_task_rows("icn", "", (0.72, 0.78)),
        "grain alone, softmax": RowSpec(f"{INPUT_NOISE} icn.alpha=0 icn.max_steps=1"),
        "icn with grain, softmax": RowSpec(INPUT_NOISE),
    }


def build_sampling_rows() -> dict[str, RowSpec]:
    """Build table 2: each combination of sampler and stopping criterion."""
    rows: dict[str, RowSpec] = {}
    for (stop, sampler), paper_errors in SAMPLING_PAPER_ERRORS.items():
        overrides = f"icn.start=noise icn.stop={stop} icn.sampler={sampler} icn.max_steps=100"
        rows |= build_task_rows(f"{sampler}, {stop}", overrides, paper_errors)
    return rows


def build_cifar_rows(
    method_prefix: str,
    *,
    plain: ErrorPair,
    smooth: float,
    dcgan: float,
    noise: ErrorPair,
    icn: ErrorPair,
) -> dict[str, RowSpec]:
    """Build half of table 3 from the paper's errors. `method_prefix` is "" or "augment+"."""
    dcgan_overrides = f"method={method_prefix}negatives negatives.by_class=true task=one_vs_all"
    return {
        **build_task_rows(f"{method_prefix}plain", f"method={method_prefix}plain", plain),
        f"{method_prefix}smooth, softmax": RowSpec(f"method={method_prefix}smooth", smooth),
        f"{method_prefix}dcgan, one_vs_all": RowSpec(dcgan_overrides, dcgan, baseline="dcgan"),
        **build_task_rows(f"{method_prefix}noise", f"method={method_prefix}noise", noise),
        **build_task_rows(f"{method_prefix}icn", f"method={method_prefix}icn", icn),
    }


def build_label_count_rows(*, is_full_size: bool) -> dict[str, RowSpec]:
    """Build figure 3. The paper gives no numbers for it, but its last points are in table 1."""
    rows = {}
    for label_count, step_count in STEPS_BY_LABEL_COUNT.items():
        for method, paper_error in MNIST_PAPER_ERRORS["icn_cnn"].items():
            overrides = f"method={method} data.train_size={label_count} data.validation_fraction=0"
            if step_count is not None and not is_full_size:
                overrides += f" train.steps={step_count}"
            is_last_point = label_count == max(STEPS_BY_LABEL_COUNT)
            rows[f"{method}, {label_count}"] = RowSpec(
                overrides, paper_error if is_last_point else None
            )
    return rows


def build_full_mnist_rows(*, is_full_size: bool) -> dict[str, RowSpec]:
    """Build the rows of both of the paper's networks on all MNIST labels."""
    rows = {}
    for model, paper_errors in MNIST_PAPER_ERRORS.items():
        for method, paper_error in paper_errors.items():
            overrides = f"method={method} model.name={model}"
            if not is_full_size:
                overrides += f" {SHORT_OVERRIDES_BY_MODEL[model]}"
            rows[f"{method}, {model}"] = RowSpec(overrides, paper_error)
    return rows


def build_table_specs(*, is_full_size: bool) -> dict[str, TableSpec]:
    """Build every table, keyed by its name on the command line."""
    return {
        "table1": TableSpec(small=SMALL_MNIST, full=FULL_MNIST, rows=build_negatives_rows()),
        "table2": TableSpec(small=SMALL_MNIST, full=FULL_MNIST, rows=build_sampling_rows()),
        "figure3": TableSpec(
            small=SMALL_MNIST,
            full=FULL_MNIST,
            rows=build_label_count_rows(is_full_size=is_full_size),
        ),
        "mnist": TableSpec(
            small=SizeSpec("icn_mnist", SHORT_MNIST_OVERRIDES),
            full=FULL_MNIST,
            rows=build_full_mnist_rows(is_full_size=is_full_size),
        ),
        "table3": TableSpec(
            small=SizeSpec("icn_cifar10", SHORT_RESNET_OVERRIDES),
            full=SizeSpec("icn_cifar10"),
            rows={
                "conv_dbn": RowSpec("", 21.1, baseline="conv_dbn"),
                **build_cifar_rows(
                    "",
                    plain=(12.38, 13.44),
                    smooth=12.65,
                    dcgan=12.99,
                    noise=(11.94, 13.28),
                    icn=(11.46, 12.94),
                ),
                **build_cifar_rows(
                    "augment+",
                    plain=(7.06, 6.70),
                    smooth=6.89,
                    dcgan=6.75,
                    noise=(6.90, 6.58),
                    icn=(6.70, 6.52),
                ),
            },
        ),
        "grain": TableSpec(
            small=SizeSpec("icn_cifar10", MUON_RESNET_OVERRIDES),
            full=SizeSpec("icn_cifar10"),
            rows={
                "no grain": RowSpec("icn.grain=0"),
                "icn": RowSpec(""),
                "plain": RowSpec("method=plain"),
                "mnist, no grain": RowSpec("data.source=mnist icn.grain=0"),
                "mnist, icn": RowSpec("data.source=mnist"),
            },
        ),
        "table4": TableSpec(
            small=SizeSpec("icn_svhn", f"{SHORT_RESNET_OVERRIDES} data.extra=false"),
            full=SizeSpec("icn_svhn"),
            rows={
                "plain": RowSpec("method=plain", 2.01),
                "smooth": RowSpec("method=smooth", 1.96),
                "dcgan": RowSpec(FIXED_NEGATIVES, 1.98, baseline="dcgan"),
                "noise": RowSpec("method=noise", 1.99),
                "icn": RowSpec("", 1.95),
            },
        ),
    }
