"""Custom methods."""

import shlex

import numpy as np
import pytest
import torch
from support import assert_same_responses, create_requests, run_lm_eval, run_methods
from unit_support import read_json_lines

from tad_eval import TADLM, Method, TadError, ask, compare, load_results
from tad_eval.backends.registry import validate_parameter_names
from tad_eval.cli import main
from tad_eval.engine.request import SamplingParams
from tad_eval.methods.registry import MethodRegistry
from tad_eval.methods.tad import TAD
from tad_eval.methods.validation import needs_only_answer_logits

METHOD_SOURCE = """
from tad_eval import Method

class Mine(Method):
    name = "mine"
    references = ("silence", "noise")
    weight: float = 1.0

    def scores(self, step):
        return self.weight * step.audio - step.references["silence"] - step.references["noise"]
"""
GEN_KWARGS = {"max_gen_toks": 2}


class CopyOfTAD(Method):
    name = "copy"
    references = ("silence",)
    alpha: float = 1.0
    tau: float = 0.2

    def scores(self, step):
        silent = step.references["silence"]
        delta = step.margin(step.audio) - step.margin(silent)
        # In place, which must not affect the other methods.
        scores = step.audio.mul_(1 + self.alpha).sub_(self.alpha * silent)
        if step.number == 0:
            scores[:, step.tokens["yes"]] -= 2.5 * (delta < self.tau)[:, None]
        return scores


def create_method_class(scores, references=()):
    return type(
        "Custom", (Method,), {"name": "custom", "references": references, "scores": scores, "__module__": __name__}
    )


@pytest.fixture
def method_file(tmp_path):
    (tmp_path / "mine.py").write_text(METHOD_SOURCE)
    return tmp_path / "mine.py"


def test_copy_of_tad_matches_tad_with_no_extra_forward(model):
    def run_and_count(methods):
        runner = model.select_runner(dict.fromkeys(requests, ())).model_runner
        runner.computed_token_count = 0
        return list(run_methods(model, requests, methods).values()), runner.computed_token_count

    requests = create_requests()
    expected, expected_token_count = run_and_count(["tad"])
    actual, actual_token_count = run_and_count([CopyOfTAD, "tad"])
    assert_same_responses(dict(enumerate(actual)), dict(enumerate(expected * 2)))
    assert actual_token_count == expected_token_count


def test_step_number_counts_the_output_tokens(model):
    tokens = model.prompt_builder.tokenizer.encode("Is there a sound of dog")

    def force_tokens(self, step):
        return torch.nn.functional.one_hot(torch.full([len(step.audio)], tokens[step.number]), step.audio.shape[1])

    requests = [request._replace(sampling_params=SamplingParams(len(tokens))) for request in create_requests()]
    responses = run_methods(model, requests, [create_method_class(force_tokens)])
    assert {response.text for response in responses.values()} == {"Is there a sound of dog"}


def test_reference_may_be_a_function_of_the_waveform(model):
    def reverse_waveform(waveform):
        return waveform[::-1]

    def mute_waveform(waveform, sampling_rate):
        waveform *= 0  # which must not modify the clip
        return waveform if sampling_rate == 16_000 else None

    for function, builtin_name in {reverse_waveform: "reverse", mute_waveform: "silence"}.items():
        method_class = create_method_class(
            lambda self, step, key=function: 2 * step.audio - step.references[key], (function,)
        )
        actual = list(run_methods(model, create_requests(), [method_class, f"aad:1:reference={builtin_name}"]).values())
        assert_same_responses(dict(enumerate(actual[:12])), dict(enumerate(actual[12:])))


def test_custom_steering_matches_avs(model):
    class Steer(Method):
        name = "steer"
        references = ("silence",)

        def steering(self, states):
            return 0.3 * (states.audio - states.references["silence"])

    actual, expected = (run_methods(model, create_requests(), [spec]).values() for spec in (Steer, "avs:0.3:beta=0"))
    assert_same_responses(dict(enumerate(actual)), dict(enumerate(expected)))


@pytest.mark.parametrize(
    ("scores", "references", "message"),
    [
        (
            lambda self, step: step.audio[:, :5],
            (),
            r"method custom: .* shape \[\d+, 512\], but returned shape \[\d+, 5\]",
        ),
        (lambda self, step: None, (), "method custom: .* returned NoneType"),
        (lambda self, step: step.audio.log(), (), "method custom gave scores that are NaN"),
        (lambda self, step: step.audio - torch.inf, (), "method custom gave .* forbid every token"),
        (
            lambda self, step: step.references["noise"],
            ("silence",),
            "method custom: .*'noise' is not among its references",
        ),
        (lambda self, step: step.audio, ("slience",), "Did you mean 'silence'"),
        (lambda self, step: step.audio, "silence", "must be a tuple"),
        (lambda self, step: step.audio, (np.atleast_2d,), "reference atleast_2d must return one channel"),
        (lambda self, step: step.audio / step.audio.std(), (), "custom .* depend on the other questions"),
        (Method.scores, (), "defines none of"),
    ],
)
def test_error_names_the_invalid_method(scores, references, message, model):
    with pytest.raises(TadError, match=message):
        run_methods(model, create_requests()[:2], ["tad", create_method_class(scores, references)])


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (('"mine"', '"tad"'), "Two methods are named 'tad'"),
        (("weight", "dtype"), "cannot have a parameter named dtype"),
        (("weight", "clips_truncated"), "cannot have a parameter named clips_truncated"),
        (("1.0", "oops"), "mine.py, line 7: NameError"),
        (('name = "mine"', "pass"), "defines no subclass"),
    ],
)
def test_error_names_the_problem_in_method_file(replacement, message, method_file):
    method_file.write_text(METHOD_SOURCE.replace(*replacement))
    with pytest.raises(TadError, match=message):
        validate_parameter_names(MethodRegistry(method_file))


def test_purity_does_not_depend_on_module_or_base_class(model):
    class InPlace(TAD):
        __module__ = "tad_eval.methods.in_place"
        name = "in_place"

        def scores(self, step):
            return step.audio.neg_()

    requests = create_requests()[:2]
    expected = run_methods(model, requests, ["aad:1"])
    actual = run_methods(model, requests, [InPlace, "aad:1"])
    assert_same_responses({key: actual[key] for key in expected}, expected)


def test_steering_with_a_noise_reference_uses_the_lm_eval_seed(tiny_checkpoint, questions):
    class Steer(Method):
        name = "steer"
        references = ("noise",)

        def steering(self, states):
            return 0.3 * (states.audio - states.references["noise"])

    model = TADLM(tiny_checkpoint, method=Steer)
    results = run_lm_eval(
        {}, model=model, metadata={"questions": questions}, gen_kwargs=GEN_KWARGS, limit=1, random_seed=7
    )
    assert results["config"]["tad_eval"]["setting"] == "steer:seed=7"


@pytest.mark.parametrize("arguments", [{"method": "mine:2"}, {"method": "mine:weight=2"}, {"weight": 2}])
def test_lm_eval_loads_validates_and_records_a_custom_method(arguments, method_file, tiny_checkpoint, questions):
    arguments |= {"pretrained": tiny_checkpoint, "method_file": str(method_file)}
    results = run_lm_eval(arguments, metadata={"questions": questions}, gen_kwargs=GEN_KWARGS, limit=2)
    metadata = results["config"]["tad_eval"]
    assert (metadata["setting"], metadata["weight"], len(metadata["method_source"])) == ("mine:2", 2, 32)
    evidence = results["samples"]["audio_yesno"][0]["evidence"]
    audio_logits = torch.tensor(evidence["yes_logits_audio"] + evidence["no_logits_audio"])
    silent_logits = torch.tensor(evidence["yes_logits_silent"] + evidence["no_logits_silent"])
    yes, no = (2 * audio_logits - silent_logits - torch.tensor(evidence["further_logits"][0])).split(4)
    assert evidence["margin"] == pytest.approx(float(yes.logsumexp(0) - no.logsumexp(0)), abs=1e-3)
    with pytest.raises(TadError, match="weight='much'"):
        run_lm_eval({"pretrained": tiny_checkpoint, "method_file": str(method_file), "weight": "much"})
    with pytest.raises(TadError, match="mine has no parameter reference"):
        run_lm_eval({"pretrained": tiny_checkpoint, "method_file": str(method_file), "reference": "text"})


def test_edited_method_is_recomputed_and_reported_separately(method_file, tiny_checkpoint, questions, tmp_path, caplog):
    def run_compare():
        caplog.clear()
        options = {"metadata": {"questions": questions}, "gen_kwargs": GEN_KWARGS}
        with caplog.at_level("INFO", "tad_eval"):
            model = {"pretrained": tiny_checkpoint, "method_file": method_file}
            compare([model], ["audio_yesno"], tmp_path / "out", ["mine", "tad"], **options)
        return caplog.text

    # Only the built-in method's answers are reused.
    assert "from the cache" not in run_compare() and "20 of 40 answers come from the cache" in run_compare()
    method_file.write_text(METHOD_SOURCE.replace("- step", "+ step"))
    assert "20 of 40 answers come from the cache" in run_compare()
    method_file.unlink()
    assert load_results(tmp_path / "out").scores["method"].nunique() == 3
    assert main(["submit", str(tmp_path / "out"), "--output", str(tmp_path / "bundle")]) == 0
    assert main(["verify", str(tmp_path / "bundle"), "--metadata", f"questions={questions}"]) == 0
    assert main(["report", str(tmp_path / "bundle"), "--output", str(tmp_path / "report")]) == 0
    assert "mine:1 (source " in (tmp_path / "report/leaderboard.md").read_text()


def test_classes_with_different_closures_share_no_cache(model, tmp_path):
    def create_scaling_method(factor):
        return create_method_class(lambda self, step: factor * step.audio)

    (positive,) = run_methods(model, create_requests()[:1], [create_scaling_method(1)], tmp_path).values()
    (negative,) = run_methods(model, create_requests()[:1], [create_scaling_method(-1)], tmp_path).values()
    assert positive.text != negative.text


def test_method_that_reads_a_file_gets_no_stale_responses(model, tmp_path):
    factor_file = tmp_path / "factor.txt"
    method = create_method_class(lambda self, step: float(factor_file.read_text()) * step.audio)
    requests = create_requests(SamplingParams(2))[:2]
    for factor in ("1", "-1"):
        factor_file.write_text(factor)
        assert run_methods(model, requests, [method], tmp_path / "cache") == run_methods(model, requests, [method])


def test_ask_accepts_a_file_a_class_or_an_instance(method_file, tiny_checkpoint, questions):
    clip = questions.parent / read_json_lines(questions)[0]["audio"]
    methods = ["mine:3", CopyOfTAD, CopyOfTAD(alpha=2)]
    responses = ask(clip, "Is it?", methods, pretrained=tiny_checkpoint, method_file=method_file)
    assert list(responses) == ["mine:3", "copy:1", "copy:2"]


def test_tune_sweeps_custom_parameters_if_the_logged_logits_suffice(
    method_file, tiny_checkpoint, questions, tmp_path, capsys
):
    def run_tune():
        options = {"metadata": {"questions": str(questions)}, "gen_kwargs": GEN_KWARGS}
        compare(
            [tiny_checkpoint], ["audio_yesno"], tmp_path / "out", ["mine"], {"method_file": str(method_file)}, **options
        )
        return main(["tune", str(tmp_path / "out"), "--method_file", str(method_file), "--grid", "weight=0.5,3"])

    assert run_tune() == 0
    stdout = capsys.readouterr().out
    assert "weight=" in stdout and (tmp_path / "out/tune/tune-audio_yesno-mine.pdf").exists()
    assert any(
        part.endswith(("method=mine:0.5", "method=mine:3")) for part in shlex.split(stdout.strip().splitlines()[-1])
    )
    method_file.write_text(
        METHOD_SOURCE.replace("self.weight * step.audio", "step.audio.softmax(-1).amax(-1, True) * step.audio")
    )
    assert run_tune() == 1 and "needs more than the logged" in capsys.readouterr().err


def test_method_that_indexes_other_tokens_needs_all_logits():
    assert needs_only_answer_logits(CopyOfTAD())
    method_class = create_method_class(lambda self, step: step.audio * step.audio[:, 9000:9001][:, [0]])
    assert not needs_only_answer_logits(method_class())
