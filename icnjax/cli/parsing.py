"""The argparse building blocks that the parsers of all commands share."""

import argparse
import fractions
from collections.abc import Callable, Sequence
from typing import NoReturn

from icnjax.cli.commands import CommandHandler
from icnjax.errors import UsageError

type Subparsers = argparse._SubParsersAction[CommandParser]


class CommandParser(argparse.ArgumentParser):
    """An argument parser that raises `UsageError` instead of printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        """Report an invalid command line.

        Args:
            message: argparse's description of the error.

        Raises:
            UsageError: Always.
        """
        raise UsageError(f"{message}. See {self.prog} --help.")


class StoreOnce(argparse.Action):
    """Stores the value of an option that names data or a run, and that has no default.

    argparse's own action would silently keep the last of several values.
    """

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[object] | None,
        option_string: str | None = None,
    ) -> None:
        """Store the value.

        Args:
            parser: The command's parser.
            namespace: The options that were parsed so far.
            values: The option's value.
            option_string: The option's name.

        Raises:
            UsageError: If the option already has a different value.
        """
        previous_value = getattr(namespace, self.dest)
        if previous_value is not None and previous_value != values:
            raise build_repeated_option_error(str(option_string), previous_value, values)
        setattr(namespace, self.dest, values)


def build_repeated_option_error(
    option: str, first_value: object, second_value: object
) -> UsageError:
    """Build the error for a single-value option that has two different values.

    Args:
        option: The name of the option, with its dashes.
        first_value: Its earlier value.
        second_value: Its later value.

    Returns:
        An error that lists both values.
    """
    return UsageError(
        f"{option} takes one value, got {first_value!r} and {second_value!r}. "
        "Keep one of them, or run the command once for each."
    )


def add_command(
    subparsers: Subparsers, name: str, handler: CommandHandler, summary: str, *, epilog: str = ""
) -> CommandParser:
    """Register a command.

    Args:
        subparsers: The subparsers of the program or of a command group.
        name: The name of the command.
        handler: Runs the command. It is stored as `handler` in the parsed arguments.
        summary: One sentence for the command list and for the command's own help.
        epilog: Text for the end of the command's help.

    Returns:
        The command's parser, which does not accept abbreviated options.
    """
    parser = subparsers.add_parser(
        name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
    )
    parser.set_defaults(handler=handler)
    return parser


def add_command_group(subparsers: Subparsers, name: str, summary: str) -> Subparsers:
    """Register a command that requires a subcommand.

    Args:
        subparsers: The subparsers of the program.
        name: The name of the group.
        summary: One sentence for the command list and for the group's own help.

    Returns:
        The subparsers to which the group's commands are added.
    """
    parser = subparsers.add_parser(name, help=summary, description=summary)
    return parser.add_subparsers(required=True)


def make_list_parser[Item](item_type: Callable[[str], Item]) -> Callable[[str], list[Item]]:
    """Make an argparse `type` for a comma-separated list.

    Args:
        item_type: Converts one item, such as `int`.

    Returns:
        A function from the option's text to its converted, non-empty items.
    """

    def parse_list(text: str) -> list[Item]:
        items = [item.strip() for item in text.split(",")]
        try:
            return [item_type(item) for item in items if item]
        except ValueError:
            raise argparse.ArgumentTypeError(
                f"expected comma-separated {item_type.__name__} values, got {text!r}"
            ) from None

    return parse_list


def parse_fraction(text: str) -> float:
    """Parse a decimal number or a fraction, as an argparse `type`.

    Args:
        text: A number such as "0.1" or "8/255".

    Returns:
        Its value.

    Raises:
        argparse.ArgumentTypeError: If `text` is not a number.
    """
    try:
        return float(fractions.Fraction(text))
    except ValueError, ZeroDivisionError:
        raise argparse.ArgumentTypeError(
            f"expected a value such as 0.1 or 8/255, but found no number in {text!r}"
        ) from None
