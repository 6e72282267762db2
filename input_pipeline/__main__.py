"""`python -m input_pipeline` prepares, describes, draws and checks a data set, and times its pipeline.

Every command except `cache` takes a data set's name or path, as `ip.load` does, and takes the arguments of
`ip.load` as flags. A fault in the data or in the arguments ends the command with a message and a nonzero exit
status.
"""

import argparse
import inspect
import logging
import sys
from collections.abc import Callable

from input_pipeline.cli.arguments import RECIPES
from input_pipeline.cli.bench import bench
from input_pipeline.cli.check import check
from input_pipeline.cli.prepare import cache, info, prepare
from input_pipeline.cli.show import show
from input_pipeline.formats.flags import add_load_options, as_flags
from input_pipeline.schema import AmbiguityError, DataError

_NAME_HELP = "a data set's name, a folder, a file, a bucket address or a quoted pattern"
_EXAMPLES = """examples:
  python -m input_pipeline prepare ~/photos --store-size 256
  python -m input_pipeline prepare ~/photos --out gs://bucket/photos --beam
  python -m input_pipeline info cifar10 --data-dir ~/data
  python -m input_pipeline show cifar10 --recipe classification --step 1234
  python -m input_pipeline info train.csv --label species
  python -m input_pipeline info scans --files 'image=img/{name}.png' 'segmentation=gt/{name}.png'
  python -m input_pipeline check ~/photos.zip
  python -m input_pipeline bench ~/photos --batch-size 64
  python -m input_pipeline bench my_pipeline.py:loader
  python -m input_pipeline cache clear cifar10
"""


def main(arguments: list[str] | None = None) -> None:
    """Runs one command. A fault in the data or the arguments ends the process with its message."""
    args = create_parser().parse_args(arguments)
    logger, handler = logging.getLogger("input_pipeline"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        args.run(args)
    except AmbiguityError as error:
        sys.exit(f"DataError: {error.written(as_flags)}")
    except (DataError, ValueError, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        logger.removeHandler(handler)


def create_parser() -> argparse.ArgumentParser:
    """Returns the parser of all the commands. The reference page is generated from its texts."""
    keep_lines = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "python -m input_pipeline", description=__doc__, epilog=_EXAMPLES, formatter_class=keep_lines
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        text = inspect.getdoc(run) or ""
        summary = text.partition("\n")[0]
        command = commands.add_parser(
            run.__name__, help=summary, description=text, formatter_class=keep_lines
        )
        command.set_defaults(run=run)
        return command

    command = add_command(prepare)
    _add_data_arguments(command)
    command.add_argument(
        "--out",
        metavar="ADDRESS",
        help="a folder or bucket address to write a store for each split under (default: the cache)",
    )
    command.add_argument(
        "--beam",
        nargs=argparse.REMAINDER,
        help="write the shards with Apache Beam; needs `--out`, and passes all later arguments to Beam",
    )

    _add_data_arguments(add_command(info))

    command = add_command(show)
    _add_loader_arguments(command, batch_size=48)
    command.add_argument(
        "--step", type=int, help="the step of the batch to draw, or the page of stored examples (default: 0)"
    )
    command.add_argument(
        "--out",
        metavar="FILE",
        default="contact_sheet.png",
        help="the image file to write (default: `contact_sheet.png`)",
    )

    _add_data_arguments(add_command(check))
    _add_loader_arguments(add_command(bench), batch_size=256)

    command = add_command(cache)
    command.add_argument(
        "action", nargs="?", choices=["list", "clear"], default="list", help="what to do (default: `list`)"
    )
    command.add_argument("name", nargs="?", help="the data set to list or clear, as the list names it")
    command.add_argument("--all", action="store_true", help="clear every data set")
    return parser


def _add_data_arguments(
    command: argparse.ArgumentParser, *, name_help: str = _NAME_HELP, default_split: str = "every split"
) -> None:
    command.add_argument("name", metavar="NAME_OR_PATH", help=name_help)
    command.add_argument("--split", help=f"a split's name, or a split string (default: {default_split})")
    add_load_options(command)


def _add_loader_arguments(command: argparse.ArgumentParser, *, batch_size: int) -> None:
    _add_data_arguments(
        command,
        name_help=f"{_NAME_HELP}; or `FILE.py:NAME`, your own loader, recipe or function that makes one",
        default_split="`train`, or else the first split",
    )
    command.add_argument("--recipe", choices=RECIPES, help="the recipe whose training batches to use")
    command.add_argument(
        "--batch-size", type=int, default=batch_size, help=f"the batch size (default: {batch_size})"
    )
    command.add_argument("--seed", type=int, default=0, help="the loader's seed (default: 0)")


if __name__ == "__main__":
    main()
