"""Look at your data, check it, and time its pipeline."""

import argparse
import logging
import sys

from input_pipeline.cli import arguments as flags
from input_pipeline.cli import bench, check, prepare, show
from input_pipeline.cli import prepare as cache
from input_pipeline.cli import prepare as describe
from input_pipeline.cli.arguments import RECIPES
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m input_pipeline",
        description=__doc__,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for run in (prepare.prepare, describe.info, show.show, check.check, bench.bench):
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        takes_loader = run in (show.show, bench.bench)
        own = ", or FILE.py:NAME for a loader or recipe of yours, or a function that makes one"
        about = "a data set's name, a folder, a file or a quoted pattern" + (own if takes_loader else "")
        command.add_argument("name", metavar="NAME_OR_PATH", help=about)
        command.add_argument(
            "--split", help=f"a split string (default: {'train' if takes_loader else 'each split'})"
        )
        flags.add_load_options(command)
        if run is prepare.prepare:
            command.add_argument("--out", metavar="ADDRESS", help="a folder or gs:// path to write stores to")
            command.add_argument(
                "--beam", nargs=argparse.REMAINDER, help="run on Apache Beam; all that follows is its options"
            )
        if takes_loader:
            command.add_argument("--recipe", choices=RECIPES, help="the recipe whose training batches to use")
            command.add_argument("--batch-size", type=int, default=256 if run is bench.bench else 48)
            command.add_argument("--seed", type=int, default=0)
        if run is show.show:
            command.add_argument("--step", type=int, help="which batch, or without a recipe which page")
            command.add_argument("--out", default="contact_sheet.png", help="default: %(default)s")
    command = commands.add_parser("cache", help=cache.cache.__doc__, description=cache.cache.__doc__)
    command.set_defaults(run=cache.cache)
    command.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    command.add_argument("name", nargs="?", help="the data set whose stores to clear")
    command.add_argument("--all", action="store_true", help="clear everything")
    return parser


def main(arguments: list[str] | None = None) -> None:
    args = _parser().parse_args(arguments)
    logger, handler = logging.getLogger("input_pipeline"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        args.run(args)
    except AmbiguityError as error:
        sys.exit(f"DataError: {error.written(flags.as_flags)}")
    except (DataError, ValueError, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        logger.removeHandler(handler)


if __name__ == "__main__":
    main()
