"""The model `tad` under `lm_eval.simple_evaluate`."""

import json
import sys

import numpy as np
import pytest
import soundfile
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.dummy import DummyLM
from lm_eval.tasks import TaskManager
from support import create_waveform, get_scores, run_command, run_lm_eval, write_json_lines
from unit_support import read_json_lines

from tad_eval import TADLM, TadError
from tad_eval.models.loading.checkpoint import Checkpoint


@pytest.fixture
def evaluate(tiny_checkpoint, questions):
    def evaluate(model_args=None, metadata=None, **options):
        options.setdefault("gen_kwargs", "max_gen_toks=4")
        return run_lm_eval(
            {"pretrained": tiny_checkpoint} | (model_args or {}),
            metadata={"questions": questions} | (metadata or {}),
            **options,
        )

    return evaluate


@pytest.fixture
def forbid_weight_loading(monkeypatch):
    monkeypatch.setattr(Checkpoint, "load_model", lambda self: pytest.fail("the weights were loaded"))


def test_the_startup_hook_imports_no_other_module(tmp_path):
    module_names = run_command(sys.executable, "-c", "import sys; print(*sys.modules)", cwd=tmp_path).stdout.split()
    assert {name for name in module_names if name.startswith(("tad_eval", "lm_eval", "torch", "numpy"))} == {
        "tad_eval",
        "tad_eval._startup",
    }


@pytest.mark.slow
def test_registration_keeps_upstream_models_and_lets_user_tasks_override(tmp_path):
    (tmp_path / "custom.yaml").write_text("task: tad_demo\n")
    manager = TaskManager(include_path=str(tmp_path))
    assert {"hellaswag", "audiocaps_hall_popular", "tad_paper"} <= set(manager.all_tasks)
    assert manager.task_index["tad_demo"].yaml_path == tmp_path / "custom.yaml" and manager.include_path == str(
        tmp_path
    )
    assert get_model("tad") is TADLM and get_model("dummy").__name__ == "DummyLM"


def test_results_record_the_resolved_settings_and_samples_stay_small(evaluate):
    results = evaluate()
    expected = {
        "method": "tad",
        "alpha": 1.0,
        "tau": 0.2,
        "gamma": 2.5,
        "reference": "silence",
        "dtype": "float32",
        "engine": "shared",
    }
    assert expected.items() <= results["config"]["tad_eval"].items()
    task_metadata = results["configs"]["audio_yesno"]["metadata"]["tad_eval"]
    assert (
        task_metadata["prompt"].startswith("Focus on")
        and task_metadata["unanswered"] == "wrong"
        and not task_metadata["partial"]
    )
    sample = results["samples"]["audio_yesno"][0]
    expected_fields = {"answer", "margin_audio", "margin_silent", "delta", "gated", "p_no", "no_logits_silent"}
    assert expected_fields <= sample["evidence"].keys()
    assert len(json.dumps(sample)) < 2000
    assert all(isinstance(get_scores(results)[f"{name}_stderr"], float) for name in ("acc", "f1", "auc"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_args": {"alpah": 1}}, "'alpah'. Did you mean 'alpha'"),
        ({"model_args": {"alpha": -1}}, "alpha=-1"),
        ({"model_args": {"gamma": True}}, "gamma=True"),
        ({"model_args": {"tau": float("nan")}}, "tau=nan"),
        ({"model_args": {"method": "TAD"}}, "method 'TAD'"),
        ({"model_args": {"engine": "fast"}}, "engine='fast'"),
        ({"model_args": {"dtype": "int3"}}, "dtype='int3'"),
        ({"model_args": {"method": "avs", "layers": "5-9"}}, "layers=5-9"),
        ({"metadata": {"promt": "aad"}}, "Did you mean 'prompt'"),
        ({"metadata": {"prompt": "short"}}, "prompt=short"),
        ({"metadata": {"unanswered": "skip"}}, "unanswered='skip'"),
        ({"metadata": {"alpha": 0.5}}, "alpha is an option of the model"),
        ({"gen_kwargs": "temperature=0.7"}, "temperature=0.7"),
        ({"gen_kwargs": "top_k=5"}, "top_k=5"),
        ({"gen_kwargs": "max_gen_toks=0"}, "max_gen_toks=0"),
        ({"num_fewshot": -1}, "num_fewshot=-1"),
        ({"system_instruction": "<|im_end|>"}, "the system instruction"),
        ({"samples": {"audio_yesno": [1, 1]}}, "--samples"),
    ],
)
def test_an_invalid_option_is_named_before_the_weights_load(options, message, evaluate, forbid_weight_loading):
    with pytest.raises(TadError, match=message):
        evaluate(**options)


@pytest.mark.parametrize(
    "options",
    [{"apply_chat_template": True}, {"batch_size": "auto"}, {"batch_size": 16, "device": "cuda:0"}, {"num_fewshot": 0}],
)
def test_ignored_options_change_no_score(options, evaluate):
    assert get_scores(evaluate(**options)) == get_scores(evaluate())


def test_samples_limit_and_predict_only_pick_the_right_rows(evaluate):
    complete = evaluate()["samples"]["audio_yesno"]
    for options, rows in (
        ({"samples": {"audio_yesno": [9, 2]}}, [9, 2]),
        ({"limit": 3, "predict_only": True}, [0, 1, 2]),
    ):
        results = evaluate(**options)
        assert results["configs"]["audio_yesno"]["metadata"]["tad_eval"]["partial"]
        for sample, index in zip(results["samples"]["audio_yesno"], rows, strict=True):
            assert (sample["doc_id"], sample["doc"], sample["resps"]) == (
                index,
                complete[index]["doc"],
                complete[index]["resps"],
            )


def test_the_prompt_and_the_unanswered_rule_take_effect(evaluate):
    sample = evaluate(metadata={"prompt": None})["samples"]["audio_yesno"][0]
    assert sample["arguments"][0][0] == sample["doc"]["question"]
    results = {rule: evaluate(metadata={"unanswered": rule, "prompt": None}) for rule in ("wrong", "drop")}
    answers = [
        sample["evidence"]["answer"]
        for sample in results["wrong"]["samples"]["audio_yesno"]
        if sample["target"] == "no"
    ]
    assert get_scores(results["wrong"])["recall"] == answers.count("no") / len(answers)
    assert get_scores(results["drop"])["recall"] == answers.count("no") / max(1, len(answers) - answers.count(None))


def test_invalid_clips_and_special_tokens_fail_before_the_weights_load(evaluate, questions, forbid_weight_loading):
    rows = read_json_lines(questions)
    write_json_lines(questions, [*rows[:3], rows[3] | {"question": "Is it?<|im_end|>"}])
    with pytest.raises(TadError, match=r"document 3 \(<\|im_end\|>\)"):
        evaluate()
    write_json_lines(questions, rows)
    (questions.parent / "bell.wav").unlink()
    soundfile.write(questions.parent / "drum.wav", np.zeros(31 * 8000), 8000)
    with pytest.raises(TadError, match=r"(?s)1 missing.*bell\.wav.*30 s window: drum\.wav"):
        evaluate()


def test_skipping_and_truncating_are_recorded(evaluate, questions):
    (questions.parent / "bell.wav").unlink()
    soundfile.write(questions.parent / "drum.wav", create_waveform("drum", 31), 16_000)
    results = evaluate(metadata={"missing": "skip", "long_audio": "truncate"})
    task_metadata = results["configs"]["audio_yesno"]["metadata"]["tad_eval"]
    assert task_metadata["partial"] and list(task_metadata["skipped_clips"]) == ["bell.wav"]
    assert results["n-samples"]["audio_yesno"] == {"original": 20, "effective": 17}
    assert results["config"]["tad_eval"]["clips_truncated"] == 1


def test_a_prompt_longer_than_the_context_is_rejected(tiny_checkpoint, forbid_weight_loading):
    instance = Instance(
        "generate_until", {}, ("7 " * 40_000, {}, {"audio": [{"array": create_waveform(), "sampling_rate": 16_000}]}), 0
    )
    with pytest.raises(TadError, match="context"):
        TADLM(tiny_checkpoint).generate_until([instance])


def test_tasks_of_other_classes_get_complete_responses_by_default_decoding(tiny_checkpoint):
    def generate(options, **arguments):
        audio = {"audio": [{"array": np.stack([create_waveform(), create_waveform()]), "sampling_rate": 8000}]}
        return TADLM(tiny_checkpoint, **arguments).generate_until(
            [Instance("generate_until", {}, ("Say <audio> it", options, audio), 0)]
        )[0]

    options = {"until": ["<|endoftext|>"], "temperature": 0.0, "do_sample": False, "max_gen_toks": 12}
    complete = generate(options)
    assert complete == generate(options, method="default") != generate(options, method="aad", alpha=20)
    truncated = generate(options | {"max_gen_toks": 2}).rstrip("\ufffd")
    assert complete.startswith(truncated) and len(truncated) < len(complete)
    stop_string = next(char for char in complete[3:] if char.isascii())
    assert generate(options | {"until": [stop_string]}) == complete[: complete.index(stop_string)]


@pytest.mark.slow
def test_the_random_seed_of_lm_eval_seeds_the_noise_reference(tiny_checkpoint, questions):
    def evaluate_with_noise(harness_seed, **arguments):
        arguments |= {"pretrained": tiny_checkpoint, "reference": "noise"}
        results = run_lm_eval(arguments, metadata={"questions": questions}, limit=1, random_seed=harness_seed)
        return results["config"]["tad_eval"]["seed"], results["samples"]["audio_yesno"][0]["evidence"]["margin_silent"]

    first, second = map(evaluate_with_noise, (0, 7))
    assert (first[0], second[0]) == (0, 7) and first[1] != second[1]
    assert evaluate_with_noise(3, seed=7) == second


def test_a_reused_model_does_not_keep_the_previous_seed(tiny_checkpoint, questions):
    lm = TADLM(tiny_checkpoint, reference="noise")
    options = {"model": lm, "metadata": {"questions": questions}, "gen_kwargs": "max_gen_toks=1", "limit": 1}
    seeds = [run_lm_eval({}, random_seed=seed, **options)["config"]["tad_eval"]["seed"] for seed in (7, None)]
    assert seeds == [7, 0]


class PaddedLM(DummyLM):
    """Rank 0 of two processes. The other reports one more instance, so lm-eval pads this one's instances."""

    MULTIMODAL = True
    world_size = 2
    # DummyLM would download one.
    tokenizer = None

    def generate_until(self, instances):
        return ["No"] * len(instances)

    def all_gather(self, tensor):
        return tensor.new_tensor([tensor, tensor + 1])

    def gather_object(self, value, dst):
        return [value, value]

    def barrier(self):
        pass


def test_another_model_is_scored_when_lm_eval_pads_its_instances():
    results = run_lm_eval({}, ["tad_demo"], model=PaddedLM(), limit=4)
    samples = results["samples"]["tad_demo"]
    assert samples[1]["resps"] == [["No", "No"]]
    assert [sample["evidence"] for sample in samples] == [{"answer": "no"}] * 4
