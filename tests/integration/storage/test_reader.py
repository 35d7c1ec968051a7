import json
import shutil

import pytest
from simulated_runs import simulate_runs
from support import write_json_lines
from unit_support import GOLDEN, read_json_lines

from tad_eval import TadError
from tad_eval.storage.reader import find_runs


@pytest.fixture
def edit_results(tmp_path):
    """Writes a golden results file with changes to its run and task metadata, and returns its path."""

    def edit_results(run_fields=(), task_fields=()):
        source = min((GOLDEN / "format_3/bundle").glob("results_*.json"))
        results = json.loads(source.read_text())
        results["config"]["tad_eval"].update(run_fields)
        results["configs"]["audio_yesno"]["metadata"]["tad_eval"].update(task_fields)
        (tmp_path / source.name).write_text(json.dumps(results))
        return tmp_path / source.name

    return edit_results


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_metadata_of_every_released_format_round_trips(format_version):
    for run in find_runs([GOLDEN / f"format_{format_version}"]):
        assert run.task_metadata.format == format_version
        # JSON text distinguishes 1 from 1.0 and from true.
        actual = [run.metadata.to_dict(), run.task_metadata.to_dict()]
        expected = [run.results["config"]["tad_eval"], run.results["configs"][run.task]["metadata"]["tad_eval"]]
        assert json.dumps(actual, sort_keys=True) == json.dumps(expected, sort_keys=True)


def test_fields_that_format_1_predates_have_its_implied_values():
    (run,) = find_runs([GOLDEN / "format_1/run"])
    assert (run.answer_type, run.reading, run.metadata.answering_version) == ("yes_no", "released", 0)
    assert "balanced_acc" in run.task_metadata.metrics and "miss_rate" not in run.task_metadata.metrics


@pytest.mark.parametrize(
    ("changes", "field_path"),
    [
        ({"run_fields": {"sampling_rate": "16000"}}, "config.tad_eval.sampling_rate"),
        ({"run_fields": {"setting": None}}, "config.tad_eval.setting"),
        ({"task_fields": {"format": "3"}}, "configs.audio_yesno.metadata.tad_eval.format"),
        ({"task_fields": {"metrics": [1]}}, "configs.audio_yesno.metadata.tad_eval.metrics.0"),
        ({"task_fields": {"kind": "unknown"}}, "configs.audio_yesno.metadata.tad_eval.kind"),
    ],
)
def test_invalid_metadata_error_names_the_file_and_field(changes, field_path, edit_results):
    file = edit_results(**changes)
    with pytest.raises(TadError) as error:
        find_runs([file])
    assert str(file) in str(error.value) and f"{field_path}: " in str(error.value)
    notes = []
    assert len(find_runs([file, GOLDEN / "format_1/run"], notes)) == 1 and field_path in notes[0]


def test_newer_format_is_rejected_before_validation(edit_results):
    file = edit_results({"format": 4, "name": ["new"]}, {"format": 4, "source": "new"})
    with pytest.raises(TadError, match="newer tad-eval"):
        find_runs([file], damage_notes=[])


def test_run_of_an_upstream_model_has_default_metadata(tmp_path):
    (file,) = shutil.copytree(GOLDEN / "format_1/run", tmp_path / "run").glob("results_*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"config": {"model": "hf"}, "model_name": "lab/other"}))
    (run,) = find_runs([file])
    assert (run.name, run.metadata.setting, run.is_imported) == ("lab/other", "default", True)


def test_samples_file_has_the_same_rows_as_the_evidence_file(tmp_path):
    simulate_runs(tmp_path, {"model": 1}, methods=["tad:1"], limit=40, log_samples=True)
    (run,) = find_runs([tmp_path])
    expected = run.read_table()
    evidence_file, samples_file = run.data_files
    evidence_file.unlink()
    assert run.read_table().equals(expected)
    write_json_lines(samples_file, read_json_lines(samples_file)[1:])
    with pytest.raises(TadError, match="has 39 rows, but n-samples is 40"):
        run.read_table()
