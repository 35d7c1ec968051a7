"""The table that `lm_eval` prints, and the one that `tad-eval reproduce` prints."""

import lm_eval.utils
import pandas as pd
import pytest
from support import run_cli, run_lm_eval


def answer_no(waveform, sampling_rate, prompt):
    return "No.", -1.0, 1.0


def test_the_table_names_the_method_and_explains_its_metrics(in_small_hub):
    results = run_lm_eval({"function": answer_no}, ["audiocaps_hall_random"], limit=20)
    lines = lm_eval.utils.make_table(results).splitlines()
    assert "audiocaps_hall_random (PARTIAL)" in lines[0] and "Value (tad:1)" in lines[0]
    assert "balanced_acc_corrected *" in lines[2] and "0.5000" in lines[2]
    metric_keys = [key for key in results["results"]["audiocaps_hall_random"] if "," in key and "stderr" not in key]
    assert sum(line.startswith("| ") for line in lines[1:]) == len(metric_keys)
    assert max(map(len, lines)) <= 120
    notes = " ".join(" ".join(lines).split())
    for text in ("Token-Adaptive Decoding applied", "No is the positive class", "_corrected uses", "never says Yes"):
        assert text in notes


def test_results_of_other_models_keep_lm_evals_table():
    results = {"config": {}, "results": {"arc": {"acc,none": 0.5}}, "versions": {}}
    assert lm_eval.utils.make_table(results) == lm_eval.utils.make_table.__wrapped__(results)


@pytest.mark.slow
def test_reproduce_prints_each_figure_beside_the_published_one(in_small_hub, tiny_checkpoint, tmp_path, capsys):
    arguments = ["reproduce", "--output", tmp_path, "--methods", "default,tad:1", "--metadata", "clips=1", "--model"]
    assert run_cli(*arguments, tiny_checkpoint) == 1
    assert "not one of the paper's checkpoints" in capsys.readouterr().err
    assert run_cli(*arguments, f"{tiny_checkpoint},name=Qwen/Qwen2-Audio-7B-Instruct") == 0
    figures = pd.read_csv(tmp_path / "reproduction.csv").set_index(["task", "method"])
    assert len(figures) == 8 and figures.notna().all(axis=None)
    row = figures.loc["audiocaps_hall_random", "tad:1"]
    assert row["f1_published"] == 0.853 and f"{row['f1']:.3f} / 0.853" in capsys.readouterr().out
