"""The `tad-eval` command. Only argparse loads before a command is chosen, so that --help is fast."""

import os
import sys
from collections.abc import Sequence

from tad_eval.cli.arguments import create_parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = create_parser().parse_args(argv)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")

    from tad_eval.cli import commands
    from tad_eval.console import configure_logging
    from tad_eval.errors import TadError

    configure_logging()
    try:
        return getattr(commands, f"run_{arguments.command}")(arguments) or 0
    except (TadError, OSError) as error:
        print(f"tad-eval: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        hint = " The same command resumes." if arguments.command in ("compare", "reproduce") else ""
        print(f"\ntad-eval: interrupted.{hint}", file=sys.stderr)
        return 130
