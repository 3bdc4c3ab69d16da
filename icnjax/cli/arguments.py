"""The command line grammar, with one function for each command's parser."""

import argparse
from collections.abc import Sequence

import icnjax
from icnjax.cli import album, commands
from icnjax.cli.parsing import (
    CommandParser,
    StoreOnce,
    Subparsers,
    add_command,
    add_command_group,
    build_repeated_option_error,
    make_list_parser,
    parse_fraction,
)
from icnjax.cli.predict import run_predict
from icnjax.errors import UsageError

_OVERRIDE_PREFIX = "--config."
_INPUT_FIELD_SUFFIXES = (".source", ".weights")
"""The config fields that name data or a trained network."""
_HANDLERS_WITH_OVERRIDES = (
    commands.run_train,
    commands.run_sweep,
    commands.run_search,
    commands.run_bench_samplers,
)


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse a command line.

    Args:
        arguments: The command line without the program name.

    Returns:
        The command's options, its `handler`, and `overrides`: the (field, value) pair of each
        `--config.FIELD=VALUE`, in order.

    Raises:
        UsageError: If the command line is invalid.
    """
    overrides, other_arguments = _extract_overrides(arguments)
    options = _build_parser().parse_args(other_arguments, argparse.Namespace(overrides=overrides))
    if overrides and options.handler not in _HANDLERS_WITH_OVERRIDES:
        field, _ = overrides[0]
        raise UsageError(
            f"{_OVERRIDE_PREFIX}{field} only applies to train, sweep, search and bench samplers."
        )
    _check_input_fields_are_set_once(overrides)
    if options.handler is commands.run_sweep:
        _check_axes_are_distinct(options.vary)
    return options


def _check_input_fields_are_set_once(overrides: Sequence[tuple[str, str]]) -> None:
    """Raise if two overrides name different inputs. For any other field, the last one applies."""
    first_values: dict[str, str] = {}
    for field, value in overrides:
        first_value = first_values.setdefault(field, value)
        if field.endswith(_INPUT_FIELD_SUFFIXES) and value != first_value:
            raise build_repeated_option_error(_OVERRIDE_PREFIX + field, first_value, value)


def _check_axes_are_distinct(axes: Sequence[str]) -> None:
    """Raise if `--vary` names a field twice, since only its last values would be trained."""
    axes_by_field: dict[str, str] = {}
    for axis in axes:
        field = axis.partition("=")[0].strip()
        if field in axes_by_field:
            raise UsageError(
                f"--vary names {field} twice: {axes_by_field[field]!r} and {axis!r}. "
                f"List all values in one option, as in --vary={field}=A,B."
            )
        axes_by_field[field] = axis


def _extract_overrides(arguments: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Separate `--config.FIELD=VALUE` and `--config.FIELD VALUE` from the arguments of argparse."""
    overrides, other_arguments = [], []
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        if not argument.startswith(_OVERRIDE_PREFIX):
            other_arguments.append(argument)
            continue
        field, equals_sign, value = argument.removeprefix(_OVERRIDE_PREFIX).partition("=")
        if not equals_sign:
            next_argument = next(remaining_arguments, None)
            if next_argument is None or next_argument.startswith("--"):
                raise UsageError(f"{argument} requires a value, as in {argument}=VALUE.")
            value = next_argument
        overrides.append((field, value))
    return overrides, other_arguments


def _build_parser() -> CommandParser:
    parser = CommandParser(
        prog="icnjax", description="Image classifiers that make their own hard examples."
    )
    parser.add_argument("--version", action="version", version=f"icnjax {icnjax.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_train_command(subparsers)
    _add_sweep_command(subparsers)
    _add_search_command(subparsers)
    _add_evaluate_command(subparsers)
    _add_sample_command(subparsers)
    _add_predict_command(subparsers)
    _add_export_command(subparsers)

    album_subparsers = add_command_group(
        subparsers, "album", "Sort images into classes that can be extended without training."
    )
    _add_album_create_command(album_subparsers)
    _add_album_add_command(album_subparsers)
    _add_album_sort_command(album_subparsers)
    _add_album_rename_command(album_subparsers)
    _add_album_show_command(album_subparsers)

    _add_report_command(subparsers)

    bench_subparsers = add_command_group(
        subparsers, "bench", "Benchmark samplers or convolutions on this machine."
    )
    _add_bench_samplers_command(bench_subparsers)
    _add_bench_layers_command(bench_subparsers)

    _add_list_command(subparsers)
    return parser


def _add_train_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "train",
        commands.run_train,
        "Train a network, or resume its run.",
        epilog="Override any field with --config.FIELD=VALUE, such as --config.method=plain.",
    )
    parser.add_argument(
        "--config", required=True, metavar="PRESET_OR_FILE.py", help="a preset or a config file"
    )
    parser.add_argument(
        "--workdir", action=StoreOnce, required=True, metavar="DIR", help="the run directory"
    )
    _add_cpu_devices_option(parser)
    cluster = parser.add_argument_group("multi-process training")
    cluster.add_argument(
        "--coordinator", metavar="HOST:PORT", help="the address of process 0, or auto"
    )
    cluster.add_argument("--processes", type=int, metavar="N", help="the number of processes")
    cluster.add_argument(
        "--process-id", type=int, metavar="I", help="the index of this process, from 0 to N - 1"
    )


def _add_sweep_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "sweep",
        commands.run_sweep,
        "Train each config with each seed, and compare them in tables and a plot.",
        epilog="Override a field of every run with --config.FIELD=VALUE.",
    )
    parser.add_argument(
        "--config",
        required=True,
        action="append",
        metavar="PRESET_OR_FILE.py",
        help="a preset or a config file; repeat to compare several",
    )
    parser.add_argument(
        "--workdir",
        action=StoreOnce,
        required=True,
        metavar="DIR",
        help="the directory for the runs and the tables",
    )
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="FIELD=A,B",
        help="train with each of these values; repeat for a grid",
    )
    parser.add_argument(
        "--variant",
        action="append",
        default=[],
        metavar="'NAME: FIELD=VALUE ...'",
        help="a named set of overrides; repeat for more table rows",
    )
    parser.add_argument(
        "--seeds",
        action="extend",
        type=make_list_parser(int),
        metavar="N,M",
        help="the seeds of each config (default: 0,1,2)",
    )
    parser.add_argument(
        "--baseline",
        action=StoreOnce,
        metavar="NAME",
        help="the row from which differences are taken (default: the first)",
    )
    parser.add_argument(
        "--metric", metavar="NAME", help="the error to compare: test (default) or validation"
    )
    parser.add_argument(
        "--index",
        action=StoreOnce,
        type=int,
        metavar="I",
        help="train only the run with this index, counted from 0",
    )
    parser.add_argument("--list", action="store_true", help="list the runs without training them")
    _add_overwrite_option(parser)
    _add_cpu_devices_option(parser)


def _add_search_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "search",
        commands.run_search,
        "Search for an architecture by reinforcement learning, with a random search baseline.",
        epilog="Override any field with --config.FIELD=VALUE.",
    )
    parser.add_argument(
        "--config",
        default="search_small",
        metavar="PRESET_OR_FILE.py",
        help="a preset or a config file (default: %(default)s)",
    )
    parser.add_argument(
        "--workdir", action=StoreOnce, required=True, metavar="DIR", help="the search directory"
    )
    _add_cpu_devices_option(parser)


def _add_evaluate_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "evaluate",
        commands.run_evaluate,
        "Evaluate a run on test images, and print the metrics as JSON.",
    )
    _add_finished_run_options(parser)
    parser.add_argument(
        "--data",
        action=StoreOnce,
        metavar="SOURCE",
        help="the images to evaluate (default: the run's test split)",
    )
    parser.add_argument(
        "--unfamiliar",
        action="append",
        metavar="SOURCE",
        help="out-of-distribution images to detect; repeat to score several sets",
    )
    parser.add_argument(
        "--samples", type=int, metavar="N", help="the number of stochastic passes of swapout"
    )
    attack = parser.add_argument_group("adversarial robustness")
    attack.add_argument(
        "--attack",
        action="extend",
        type=make_list_parser(str),
        metavar="fgsm,pgd",
        help="one attack or both",
    )
    attack.add_argument(
        "--epsilon",
        type=parse_fraction,
        metavar="E",
        help="the L-infinity bound for pixels in [0, 1] (default: 0.125, or 8/255 for color)",
    )
    attack.add_argument(
        "--steps", type=int, metavar="N", help="the number of PGD steps (default: 40)"
    )
    attack.add_argument(
        "--restarts", type=int, metavar="N", help="the number of PGD restarts (default: 2)"
    )
    attack.add_argument(
        "--limit", type=int, metavar="N", help="the number of images to attack (default: all)"
    )
    attack.add_argument(
        "--transfer",
        action=StoreOnce,
        metavar="DIR",
        help="a second run, for transfer attacks in both directions",
    )


def _add_sample_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "sample",
        commands.run_sample,
        "Synthesize images of each class from noise, and save them as a PNG grid.",
    )
    _add_finished_run_options(parser)
    parser.add_argument(
        "--out",
        metavar="FILE.png",
        help="the output file (default: samples.png in the run directory)",
    )
    _add_overwrite_option(parser)
    parser.add_argument(
        "--per-class",
        type=int,
        default=10,
        metavar="N",
        help="the number of images of each class (default: %(default)s)",
    )
    parser.add_argument(
        "--max-steps",
        type=int,
        default=500,
        metavar="N",
        help="the maximum number of sampler steps (default: %(default)s)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="the random seed (default: %(default)s)"
    )


def _add_predict_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "predict",
        run_predict,
        "Classify or segment images, and print one CSV row for each.",
    )
    _add_finished_run_options(parser)
    _add_inputs_argument(parser)
    parser.add_argument(
        "--probabilities", action="store_true", help="add a probability column for each class"
    )
    parser.add_argument(
        "--out",
        metavar="FILE.csv|DIR",
        help="the CSV file of a classifier (default: stdout), or the directory for the masks of a "
        "segmentation run (default: predictions in the run directory)",
    )
    parser.add_argument(
        "--scale", type=float, metavar="F", help="resize images by this factor to segment them"
    )
    _add_overwrite_option(parser)


def _add_export_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "export",
        commands.run_export,
        "Export a run's network as one file that requires only JAX.",
    )
    _add_finished_run_options(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="the output file")
    _add_overwrite_option(parser)


def _add_album_create_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "create",
        album.run_create,
        "Create an album from class directories or a label CSV file.",
    )
    _add_album_option(parser)
    parser.add_argument(
        "source", metavar="DIR_OR_CSV", help="a directory of class subdirectories, or a CSV file"
    )
    network = parser.add_mutually_exclusive_group()
    network.add_argument(
        "--workdir",
        action=StoreOnce,
        metavar="DIR",
        help="compute the features with this run's network",
    )
    network.add_argument(
        "--weights",
        action=StoreOnce,
        metavar="NAME_OR_FILE",
        help="the weights of the pretrained ResNet-18",
    )


def _add_album_add_command(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "add", album.run_add, "Add images to existing or new classes.")
    _add_album_option(parser)
    _add_inputs_argument(parser)
    parser.add_argument(
        "--label",
        action=StoreOnce,
        metavar="NAME",
        help="the class of all inputs (default: taken from class subdirectories or CSV files)",
    )


def _add_album_sort_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "sort",
        album.run_sort,
        "Print each image's class as CSV, and propose new classes for unmatched images.",
    )
    _add_album_option(parser)
    _add_inputs_argument(parser)
    parser.add_argument(
        "--copy-to", metavar="DIR", help="copy the images into class subdirectories of DIR"
    )
    parser.add_argument(
        "--keep-proposed", action="store_true", help="add the proposed classes to the album"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="X",
        help="the minimum affinity of a match, in [0, 1] (default: fitted to the album)",
    )


def _add_album_rename_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers, "rename", album.run_rename, "Rename a class, or merge it into another."
    )
    _add_album_option(parser)
    parser.add_argument("old", metavar="OLD", help="the current name of the class")
    parser.add_argument("new", metavar="NEW", help="its new name, or the class to merge it into")


def _add_album_show_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers, "show", album.run_show, "List the classes, and write the album's HTML page."
    )
    _add_album_option(parser)


def _add_report_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "report",
        commands.run_report,
        "Write the HTML report of a run, or a comparison of several runs.",
    )
    parser.add_argument(
        "--workdir",
        required=True,
        action="append",
        metavar="DIR",
        help="a run directory; repeat to compare runs",
    )
    parser.add_argument(
        "--out", metavar="FILE.html", help="the output file (default: in the first run directory)"
    )
    _add_overwrite_option(parser)


def _add_bench_samplers_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "samplers",
        commands.run_bench_samplers,
        "Compare samplers on a trained run or on an analytic density.",
        epilog="Override a sampler's settings with --config.icn.samplers.NAME.FIELD=VALUE.",
    )
    target = parser.add_mutually_exclusive_group()
    target.add_argument(
        "--workdir",
        action=StoreOnce,
        metavar="DIR",
        help="a finished run, whose class logits are the objectives",
    )
    target.add_argument(
        "--target",
        action=StoreOnce,
        metavar="NAME",
        help="the density: gaussian (default), banana or mixture",
    )
    parser.add_argument(
        "--config", metavar="FILE.py", help="a config file with custom samplers and other plug-ins"
    )
    parser.add_argument(
        "--data",
        action=StoreOnce,
        metavar="SOURCE",
        help="the real images to compare samples with (default: the run's training images)",
    )
    parser.add_argument(
        "--samplers",
        action="extend",
        type=make_list_parser(str),
        metavar="A,B",
        help="the samplers to compare (default: all)",
    )
    parser.add_argument(
        "--chains",
        action="extend",
        type=make_list_parser(int),
        metavar="N,M",
        help="the chain counts to measure (default: 20,200)",
    )
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help="the maximum number of steps of a chain (default: 200 on a run, 1000 otherwise)",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="the random seed (default: 0)")
    _add_benchmark_output_option(parser)
    _add_cpu_devices_option(parser)


def _add_bench_layers_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "layers",
        commands.run_bench_layers,
        "Time convolutions of many shapes, and their gradients.",
    )
    parser.add_argument(
        "--only", metavar="TEXT", help="time only the shapes whose name contains TEXT, such as 1x7"
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="the batch size (default: 32)")
    parser.add_argument(
        "--precision", metavar="NAME", help="the compute dtype: auto (default), float32 or bfloat16"
    )
    parser.add_argument(
        "--stock", action="store_true", help="also time XLA's native convolution, which is slow"
    )
    _add_benchmark_output_option(parser)


def _add_list_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers, "list", commands.run_list, "List the presets, models, samplers or methods."
    )
    parser.add_argument("kind", choices=list(commands.REGISTRY_LOADERS), help="what to list")


def _add_finished_run_options(parser: CommandParser) -> None:
    parser.add_argument(
        "--workdir",
        action=StoreOnce,
        required=True,
        metavar="DIR",
        help="the directory of a finished run",
    )
    parser.add_argument(
        "--config", metavar="FILE.py", help="the config file that defines the run's plug-ins"
    )


def _add_inputs_argument(parser: CommandParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="FILE_OR_DIR", help="image files, or directories of them"
    )


def _add_overwrite_option(parser: CommandParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace existing output files")


def _add_album_option(parser: CommandParser) -> None:
    parser.add_argument(
        "--album", action=StoreOnce, required=True, metavar="DIR", help="the album directory"
    )


def _add_benchmark_output_option(parser: CommandParser) -> None:
    parser.add_argument(
        "--out",
        default="runs/bench",
        metavar="DIR",
        help="the output directory (default: %(default)s)",
    )
    _add_overwrite_option(parser)


def _add_cpu_devices_option(parser: CommandParser) -> None:
    parser.add_argument(
        "--cpu-devices", type=int, metavar="N", help="run on the CPU, split into N JAX devices"
    )
