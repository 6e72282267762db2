"""Look at your data, check it, and time its pipeline."""

import argparse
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
    args = _parser().parse_args(arguments)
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m input_pipeline",
        description=__doc__,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        return command

    for run in (prepare, info, show, check, bench):
        command = add_command(run)
        takes_loader = run in (show, bench)
        name_help = "a data set's name, a folder, a file or a quoted pattern"
        if takes_loader:
            name_help += ", or FILE.py:NAME for a loader or recipe of yours, or a function that makes one"
        command.add_argument("name", metavar="NAME_OR_PATH", help=name_help)
        default_split = "train" if takes_loader else "each split"
        command.add_argument("--split", help=f"a split string (default: {default_split})")
        add_load_options(command)
        if run is prepare:
            command.add_argument("--out", metavar="ADDRESS", help="a folder or bucket to write stores to")
            beam_help = "run on Apache Beam; every argument after this one goes to Beam"
            command.add_argument("--beam", nargs=argparse.REMAINDER, help=beam_help)
        if takes_loader:
            command.add_argument("--recipe", choices=RECIPES, help="the recipe whose training batches to use")
            command.add_argument("--batch-size", type=int, default=256 if run is bench else 48)
            command.add_argument("--seed", type=int, default=0)
        if run is show:
            command.add_argument("--step", type=int, help="which batch, or without a recipe which page")
            command.add_argument("--out", default="contact_sheet.png", help="default: %(default)s")
    command = add_command(cache)
    command.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    command.add_argument("name", nargs="?", help="the data set whose stores to clear")
    command.add_argument("--all", action="store_true", help="clear everything")
    return parser


if __name__ == "__main__":
    main()
