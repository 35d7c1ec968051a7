"""Perturbations of a task's audio, and the curves over them and over checkpoints."""

import numpy as np
import pandas as pd
import pytest
from custom_tasks import create_yes_no_rows, read_leaderboard, run_models, write_task
from support import create_clip, run_cli, run_lm_eval

import tad_eval
from tad_eval import TadError
from tad_eval.audio.conditions import create_condition

FUNCTIONS = """
import numpy as np
def scale(waveform, value): return waveform * value
def hiss(waveform, sampling_rate, rng): return waveform + 0.01 * rng.standard_normal(len(waveform))
def unseeded(waveform): return waveform + 0.01 * np.random.randn(len(waveform))
def stereo(waveform): return np.stack([waveform, waveform])
"""


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "effects.py").write_text(FUNCTIONS)
    return tmp_path / "effects.py"


def perturb_clip(spec, seed=0):
    return create_condition(spec).perturb_clip(create_clip(seconds=4), seed)


@pytest.mark.parametrize("snr", [10, 0, -10])
def test_noise_has_its_snr_and_is_never_clipped(snr):
    original = create_clip(seconds=4).decode(16_000)
    waveform = perturb_clip(f"snr:{snr}").decode(16_000)
    signal = original * (waveform @ original) / (original @ original)
    assert 10 * np.log10(np.mean(signal**2) / np.mean((waveform - signal) ** 2)) == pytest.approx(snr, abs=0.4)
    assert np.abs(waveform).max() <= 1


def test_a_clip_id_changes_exactly_when_its_samples_do(functions):
    specs = [("snr:10", 0), ("snr:10.0", 0), ("snr:10", 1), ("snr:5", 0), ("reverse", 0), ("reverse", 1)]
    specs += [(f"{functions}:{name}", seed) for name in ("scale:0.5", "hiss", "hiss") for seed in (0, 1)]
    clips = [perturb_clip(*spec) for spec in specs]
    samples = [clip.decode(16_000).tobytes() for clip in clips]
    assert len(set(clips)) == len(set(samples)) == len(set(zip(clips, samples, strict=True))) == 7


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("snr:loud", "the SNR in dB"),
        ("noise:10", "Choose from: .*snr"),
        ("reverse:2", "takes no value"),
        ("{}:scale", "needs a value"),
        ("{}:hiss:2", "no parameter named value"),
        ("{}:scale:nan", "must be a number"),
        ("{}:echo", "has no function echo"),
        ("{}:unseeded", "parameter named rng"),
        ("{}:stereo", "one channel"),
    ],
)
def test_an_invalid_perturbation_is_refused(functions, spec, message):
    with pytest.raises(TadError, match=message):
        perturb_clip(spec.format(functions))


def say_yes_if_loud(audio, sampling_rate, prompt):
    return "Yes." if "rain" not in prompt and np.abs(audio).max() > 0.01 else "No."


def run_sweep(directory, perturbations, **options):
    write_task(directory, "YesNoTask", create_yes_no_rows(), "doc_to_target: answer")
    options |= {"include_path": str(directory), "perturbations": perturbations}
    models = [{"function": say_yes_if_loud, "name": name} for name in ("a", "b")]
    outcomes = tad_eval.compare(models, ["mine"], directory / "out", ["default"], **options)
    assert not any(outcome.error for outcome in outcomes)
    return tad_eval.load_results(directory / "out").scores


@pytest.mark.renders_figures
@pytest.mark.slow
def test_each_condition_has_a_leaderboard_and_a_point_on_the_curve(tmp_path, functions):
    scores = run_sweep(tmp_path, ["none", f"{functions}:scale:0.001", f"{functions}:scale:0.5", "silence"])
    expected = {"none": 1, "scale:0.001": 0.5, "scale:0.5": 1, "silence": 0.5}
    assert scores.query("metric == 'acc' and model == 'a'").set_index("perturbation")["value"].to_dict() == expected
    rows = read_leaderboard(tmp_path)
    assert set(rows["model"]) == {"a", "b", "—"} and rows["leaderboard"].nunique() == 4
    assert {"mine", "mine (perturbation: scale:0.5)"} < set(rows["leaderboard"])
    curves = [pd.read_csv(file) for file in sorted((tmp_path / "report/figures/curves").glob("a-*.csv"))]
    points = [curve.query("metric == 'acc'").set_index("point")["value"].to_dict() for curve in curves]
    assert points == [{"none": 1, "silence": 0.5}, {"none": 1, "scale:0.001": 0.5, "scale:0.5": 1}]
    assert all(file.stat().st_size for file in (tmp_path / "report/figures/curves").glob("*.pdf"))


def test_runs_are_paired_and_submitted_only_within_a_condition(tmp_path):
    run_sweep(tmp_path, ["none", "snr:10"], seeds=[1, 2])
    output = tmp_path / "out"
    results = tad_eval.paired_test(f"{output},model=a", f"{output},model=b")
    assert results[["perturbation", "seed"]].to_numpy().tolist() == [["none", ""], ["snr:10", "1 2"]]
    with pytest.raises(TadError, match=r"perturbation snr:10"):
        tad_eval.paired_test(f"{output},perturbation=none", f"{output},perturbation=snr:10")
    assert run_cli("submit", output / "a", "--output", tmp_path / "bundle") == 0
    assert set(tad_eval.load_results(tmp_path / "bundle").scores["perturbation"]) == {"none"}


def test_lm_eval_perturbs_the_audio_with_its_seed(tmp_path):
    write_task(tmp_path, "YesNoTask", create_yes_no_rows(), "doc_to_target: answer")
    (tmp_path / "model.py").write_text("def answer(audio, sampling_rate, prompt):\n    return f'Yes {audio[0]}'\n")

    def get_response(perturbation, seed):
        arguments = {"function": f"{tmp_path / 'model.py'}:answer", "method": "default"}
        options = {"include_path": str(tmp_path), "random_seed": seed, "limit": 1}
        return run_lm_eval(arguments, ["mine"], {"perturbation": perturbation}, **options)["samples"]["mine"][0][
            "resps"
        ]

    responses = [str(get_response(*case)) for case in (("snr:0", 1), ("snr:0", 1), ("snr:0", 2), (None, 1))]
    assert responses[0] == responses[1] and len(set(responses)) == 3


def test_checkpoints_form_one_curve_for_each_series(tmp_path):
    write_task(tmp_path, "YesNoTask", create_yes_no_rows(), "doc_to_target: answer")
    trained = dict.fromkeys(["a/checkpoint-1000", "b-step5"], lambda prompt: "No." if "rain" in prompt else "Yes.")
    run_models(tmp_path, trained | dict.fromkeys(["a/checkpoint-200", "twostep7"], lambda prompt: "No."))
    read_leaderboard(tmp_path)
    (file,) = (tmp_path / "report/figures/curves").glob("*.csv")
    assert pd.read_csv(file).query("metric == 'acc'")[["x", "value"]].to_numpy().tolist() == [[200, 0.5], [1000, 1]]
