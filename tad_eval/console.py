"""Prints tad-eval's log records in programs that have not configured logging."""

import logging


def configure_logging() -> None:
    log = logging.getLogger("tad_eval")
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("tad-eval: %(message)s"))
        handler.addFilter(lambda record: not logging.root.handlers)  # some libraries add a root handler later
        log.addHandler(handler)
