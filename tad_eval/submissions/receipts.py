"""The verification level of each run in a report, and the receipts that record successful reruns."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from tad_eval.errors import TadError, format_first_items
from tad_eval.paths import get_cache_directory, write_atomically
from tad_eval.storage.reader import Run
from tad_eval.storage.schema import NOT_VERIFIED, RECEIPT_FORMAT, VERIFIED, validate_format_version
from tad_eval.submissions.submit import MANIFEST_FILE_NAME
from tad_eval.submissions.verify import GroundTruthLoader, find_submissions, hash_bundle, verify_submission

log = logging.getLogger(__name__)


def write_receipt(bundle: Path, row_count: int, receipts_directory: Path | None) -> Path:
    file = _get_receipt_path(bundle, receipts_directory)
    receipt = {"format": RECEIPT_FORMAT, "bundle": bundle.resolve().name, "rows": row_count}
    with write_atomically(file) as temporary_file:
        temporary_file.write_text(json.dumps(receipt) + "\n")
    return file


def delete_receipt(bundle: Path, receipts_directory: Path | None) -> None:
    _get_receipt_path(bundle, receipts_directory).unlink(missing_ok=True)


def get_verification_levels(
    paths: Sequence[Path],
    runs: Sequence[Run],
    load_ground_truth: GroundTruthLoader,
    receipts_directory: Path | None,
    only_verified: bool,
) -> dict[Run, str]:
    """Verify every bundle under `paths`, and return the level of each of `runs`. The error lists all failed bundles."""
    levels_by_origin = {}
    errors = []
    for bundle in find_submissions(paths):
        try:
            result = verify_submission(bundle, load_ground_truth)
        except TadError as error:
            errors.append(str(error))
            continue
        for reason in dict.fromkeys(result.unavailable.values()):
            if only_verified:
                errors.append(f"The submission {bundle} cannot be verified. {reason}")
            else:
                log.warning("%s is shown but not ranked, since its labels cannot be verified. %s", bundle, reason)
        level = _read_level(_get_receipt_path(bundle, receipts_directory))
        for run in result.runs:
            levels_by_origin[run.file.resolve(), run.task] = NOT_VERIFIED if run in result.unavailable else level
    if errors:
        raise TadError("\n".join(errors))

    levels = {run: levels_by_origin.get((run.file.resolve(), run.task), "") for run in runs}
    if files := {run.file for run, level in levels.items() if not level and (run.is_in_bundle or only_verified)}:
        raise TadError(f"Cannot verify runs in no bundle with a {MANIFEST_FILE_NAME}: {format_first_items(files)}.")
    return levels


def _get_receipt_path(bundle: Path, receipts_directory: Path | None) -> Path:
    # A receipt belongs to the verifier, so it is never read from the bundle. Editing the bundle changes its name.
    return (receipts_directory or get_cache_directory("reruns")) / f"{hash_bundle(bundle)}.json"


def _read_level(receipt_file: Path) -> str:
    if not receipt_file.exists():
        return VERIFIED
    receipt = json.loads(receipt_file.read_bytes())
    validate_format_version(receipt["format"], RECEIPT_FORMAT, receipt_file)
    return f"rerun {receipt['rows']}"
