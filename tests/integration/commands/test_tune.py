import json
import shlex

import numpy as np
import pytest
from lm_eval.utils import simple_parse_args_string
from simulated_runs import simulate_runs
from support import parse_method, run_cli, run_lm_eval

from tad_eval import compare
from tad_eval.metrics.tuning import TAD_GRID, load_logged_step, predict_yes, sweep_parameters
from tad_eval.storage.reader import find_runs

METHOD_SOURCE = """
from tad_eval import Method

class Custom(Method):
    name = "custom"
    references = (abs,)
    weight: float = 1.0

    def scores(self, step):
        return self.weight * step.audio - step.references["abs"]
"""


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    simulate_runs(directory, {"lab/strong": 2.5, "lab/weak": 0.3}, methods=["default", "aad:0.5", "tad:1"])
    return directory


def test_logged_logits_reproduce_the_logged_margins(runs_directory):
    for run in find_runs([runs_directory / "lab__weak"]):
        rows = run.read_rows(with_logits=True)
        predictions = predict_yes(parse_method(run.metadata.setting), load_logged_step(rows, ["silence"]))
        assert np.array_equal(predictions, rows["margin"] > 0)


def test_best_setting_is_scored_on_held_out_clips(runs_directory):
    rows = find_runs([runs_directory / "lab__strong/default"])[0].read_rows(with_logits=True)
    method = parse_method("tad")
    sweep = sweep_parameters(rows, method, TAD_GRID)
    assert sweep.held_out_scores["best"].value > sweep.held_out_scores["default"].value
    assert sum(sweep.clip_counts) == rows["audio"].nunique()

    def is_held_out(clip_name):
        relabeled_rows = rows.assign(label_corrected=np.where(rows["audio"] == clip_name, "no", rows["label"]))
        return np.array_equal(sweep_parameters(relabeled_rows, method, TAD_GRID).scores, sweep.scores)

    assert 0 < sum(map(is_held_out, rows["audio"].unique()[:6])) < 6


@pytest.mark.renders_figures
def test_tune_writes_heat_maps_and_prints_a_command_for_the_best_setting(tiny_checkpoint, questions, tmp_path, capsys):
    gen_kwargs = {"max_gen_toks": 1}
    task_options = {"questions": str(questions)}
    compare([tiny_checkpoint], ["audio_yesno"], tmp_path, ["default"], metadata=task_options, gen_kwargs=gen_kwargs)
    assert run_cli("tune", tmp_path) == 0
    assert (tmp_path / "tune/tune-audio_yesno-silence.pdf").read_bytes().startswith(b"%PDF")
    output = capsys.readouterr().out
    _, *arguments = shlex.split(output.strip().splitlines()[-1])
    flags = dict(zip(arguments[::2], arguments[1::2], strict=True))
    assert json.loads(flags["--gen_kwargs"]) == gen_kwargs
    model_args, metadata = (simple_parse_args_string(flags[name]) for name in ("--model_args", "--metadata"))
    run_metadata = run_lm_eval(model_args, metadata=metadata, limit=1, gen_kwargs=gen_kwargs)["config"]["tad_eval"]
    assert "alpha={alpha:g}, tau={tau:g}, gamma={gamma:g}".format(**run_metadata) in output
    assert "forced choice" in output


@pytest.mark.parametrize(
    ("answering_version", "exit_code", "expected"), [(2, 0, "matched by name"), (3, 1, "has the current references")]
)
def test_reference_functions_are_matched_by_name_only_in_earlier_runs(
    answering_version, exit_code, expected, tmp_path, capsys
):
    (tmp_path / "method.py").write_text(METHOD_SOURCE)
    fields = {"method": "custom", "method_source": "other", "references": ["abs"]}
    simulate_runs(tmp_path, {"model": 1}, methods=["default"], answering_version=answering_version, **fields)
    assert run_cli("tune", tmp_path, "--method_file", tmp_path / "method.py") == exit_code
    assert expected in "".join(capsys.readouterr())
