"""A run uses all the weights of the requested checkpoint and adapter, and no others."""

import json
import re
import shutil

import pytest
import tiny_models
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from slow_cases import mark_slow_after
from support import assert_same_responses, create_requests, run_lm_eval, run_methods

from tad_eval import TadError
from tad_eval.backends.local import LocalBackend
from tad_eval.engine.request import SamplingParams
from tad_eval.models.loading.sources import ModelSource

REQUESTS = create_requests(SamplingParams(1))[:2]
OMNI_THINKER_CLASS = tf.Qwen2_5OmniThinkerForConditionalGeneration
OFFLOAD_DEVICE_MAP = {
    "model.audio_tower": "cpu",
    "model.multi_modal_projector": "cpu",
    "model.language_model": "disk",
    "lm_head": "disk",
}


def run_model(pretrained, **arguments):
    return run_methods(LocalBackend({"pretrained": pretrained} | arguments), REQUESTS)


def update_weights(file, transform):
    save_file(transform(load_file(file)), file, metadata={"format": "pt"})


def update_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.fixture
def checkpoint_copy(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "copy")


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def save_adapter(peft, model, directory, processor, **options):
    """Save a LoRA adapter for `model` in `directory`, and return the responses of the `PeftModel`."""
    torch.manual_seed(0)
    options = {"r": 2, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    peft_model = peft.get_peft_model(model, peft.LoraConfig(**options))
    tiny_models.perturb_trainable_weights(peft_model)
    peft_model.save_pretrained(directory)
    return run_model(peft_model.eval(), processor=processor)


def save_qwen2_audio_adapter(peft, tiny_checkpoint, directory, **options):
    model = tf.AutoModelForMultimodalLM.from_pretrained(tiny_checkpoint)
    return save_adapter(peft, model, directory, tf.AutoProcessor.from_pretrained(tiny_checkpoint), **options)


def rename_adapter_weights(adapter, transform):
    update_weights(
        adapter / "adapter_model.safetensors",
        lambda weights: {transform(name): tensor for name, tensor in weights.items()},
    )


def add_to_hub_cache(directory, name, cache, commit):
    repository = cache / f"models--{name.replace('/', '--')}"
    shutil.copytree(directory, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return name


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def test_a_cached_hub_model_loads_offline_at_its_commit(tiny_checkpoint, offline_cache):
    backend = LocalBackend({"pretrained": add_to_hub_cache(tiny_checkpoint, "lab/tiny", offline_cache, "c" * 40)})
    assert_same_responses(run_methods(backend, REQUESTS), run_model(tiny_checkpoint))
    assert backend.get_fingerprint().weights == "c" * 40
    assert not backend.model.use_kernels


def test_missing_weights_are_rejected(checkpoint_copy):
    update_weights(
        checkpoint_copy / "model.safetensors",
        lambda weights: {name: tensor for name, tensor in weights.items() if "projector" not in name},
    )
    with pytest.raises(TadError, match=r"would be random.*projector"):
        run_model(checkpoint_copy)


def test_a_shape_mismatch_error_names_the_weight(checkpoint_copy):
    update_weights(
        checkpoint_copy / "model.safetensors",
        lambda weights: {name: tensor[1:] if "lm_head" in name else tensor for name, tensor in weights.items()},
    )
    with pytest.raises(TadError, match=r"other shapes.*lm_head\.weight \(\[511, 32\], not \[512, 32\]\)"):
        run_model(checkpoint_copy)


def test_an_unexpected_weight_is_rejected_unless_unused_weights_matches_it(checkpoint_copy, tiny_checkpoint):
    update_weights(checkpoint_copy / "model.safetensors", lambda weights: weights | {"v_head.weight": torch.ones(2)})
    with pytest.raises(TadError, match=r"would not use: v_head\.weight"):
        run_model(checkpoint_copy)
    backend = LocalBackend({"pretrained": checkpoint_copy, "unused_weights": "^v_head"})
    assert_same_responses(run_methods(backend, REQUESTS), run_model(tiny_checkpoint))
    assert backend.get_runtime_metadata().unused_weights == ["v_head"]


def test_omitted_components_are_recorded(create_tiny_checkpoint):
    backend = LocalBackend({"pretrained": create_tiny_checkpoint("qwen2_5_omni")})
    run_methods(backend, REQUESTS)
    assert backend.get_runtime_metadata().unused_weights == ["visual"]


@pytest.mark.parametrize("family", mark_slow_after(1, ["qwen2_audio", "qwen2_5_omni"]))
def test_an_unknown_quantization_method_is_rejected(family, create_tiny_checkpoint, tmp_path):
    directory = shutil.copytree(create_tiny_checkpoint(family), tmp_path / "copy")
    update_json(directory / "config.json", quantization_config={"quant_method": "homemade"})
    with pytest.raises(TadError, match="quant_method='homemade'"):
        run_model(directory)


def test_missing_processor_files_require_the_processor_argument(checkpoint_copy, tiny_checkpoint):
    for file in [*checkpoint_copy.glob("tokenizer*"), *checkpoint_copy.glob("*processor*")]:
        file.unlink()
    with pytest.raises(TadError, match=r"lacks tokenizer\.json and preprocessor_config\.json.*processor="):
        run_model(checkpoint_copy)
    assert_same_responses(run_model(checkpoint_copy, processor=tiny_checkpoint), run_model(tiny_checkpoint))


@pytest.mark.slow
def test_lm_eval_forms_of_device_map_and_dtype_are_accepted(tiny_checkpoint, questions, tmp_path):
    assert_same_responses(run_model(tiny_checkpoint, device_map="cpu"), run_model(tiny_checkpoint))
    assert_same_responses(
        run_model(tiny_checkpoint, device_map=OFFLOAD_DEVICE_MAP, offload_folder=tmp_path),
        run_model(tiny_checkpoint),
    )
    for dtype in ("torch.bfloat16", torch.bfloat16):
        results = run_lm_eval(
            {"pretrained": tiny_checkpoint, "dtype": dtype}, metadata={"questions": questions}, limit=1
        )
        assert results["config"]["tad_eval"]["dtype"] == "bfloat16"


def test_the_fingerprint_covers_offloaded_weights(tiny_checkpoint, checkpoint_copy, tmp_path):
    update_weights(
        checkpoint_copy / "model.safetensors",
        lambda weights: {name: tensor * (1 + ("up_proj" in name)) for name, tensor in weights.items()},
    )
    versions = []
    for index, directory in enumerate([tiny_checkpoint, checkpoint_copy, tiny_checkpoint]):
        options = {"device_map": OFFLOAD_DEVICE_MAP, "offload_folder": tmp_path / str(index)}
        model = tf.AutoModelForMultimodalLM.from_pretrained(directory, **options)
        backend = LocalBackend({"pretrained": model, "processor": tf.AutoProcessor.from_pretrained(tiny_checkpoint)})
        versions.append(backend.get_fingerprint().weights)
    first, changed, repeated = versions
    assert first == repeated != changed


@pytest.mark.parametrize(
    "options",
    mark_slow_after(
        1,
        [
            {},
            {"use_dora": True},
            {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"layers\.1\.self_attn\.q_proj": 30}},
            {"modules_to_save": ["multi_modal_projector"], "target_modules": ["down_proj", "lm_head", "embed_tokens"]},
        ],
    ),
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_matches_peft_with_current_and_legacy_weight_names(options, peft, tiny_checkpoint, tmp_path):
    expected = save_qwen2_audio_adapter(peft, tiny_checkpoint, tmp_path, **options)
    assert_same_responses(run_model(tiny_checkpoint, peft=tmp_path), expected)
    assert expected != run_model(tiny_checkpoint)
    legacy_prefixes = {
        "model.language_model.": "language_model.model.",
        "model.": "",
        "lm_head.": "language_model.lm_head.",
    }
    prefix_pattern = rf"(?<=^base_model\.model\.)({'|'.join(map(re.escape, legacy_prefixes))})"
    rename_adapter_weights(tmp_path, lambda name: re.sub(prefix_pattern, lambda match: legacy_prefixes[match[0]], name))
    assert_same_responses(run_model(tiny_checkpoint, peft=tmp_path), expected)


@pytest.mark.parametrize(
    "targets", mark_slow_after(1, [["q_proj", "v_proj"], r"thinker\.(model|audio_tower)\..*\.[qv]_proj"])
)
def test_an_adapter_of_a_whole_omni_model_is_applied_to_its_thinker(targets, peft, create_tiny_checkpoint, tmp_path):
    base = create_tiny_checkpoint("qwen2_5_omni")
    expected = save_adapter(
        peft,
        OMNI_THINKER_CLASS.from_pretrained(base),
        tmp_path,
        LocalBackend({"pretrained": base}).checkpoint.processor,
    )
    rename_adapter_weights(tmp_path, lambda name: name.replace("base_model.model.", "base_model.model.thinker."))
    talker_weights = {"base_model.model.talker.model.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(2, 4)}
    update_weights(tmp_path / "adapter_model.safetensors", lambda weights: weights | talker_weights)
    update_json(tmp_path / "adapter_config.json", target_modules=targets)
    backend = LocalBackend({"pretrained": base, "peft": tmp_path})
    assert_same_responses(run_methods(backend, REQUESTS), expected)
    assert "talker" in backend.get_runtime_metadata().unused_weights


@pytest.mark.parametrize(
    ("transform", "cause"),
    mark_slow_after(
        2,
        [
            (
                lambda weights: {name.replace("layers.1", "layers.7"): tensor for name, tensor in weights.items()},
                "for another model",
            ),
            (
                lambda weights: {
                    name: tensor for name, tensor in weights.items() if "1.self_attn.q_proj.lora_B" not in name
                },
                "lacks 1 weights",
            ),
            (lambda weights: weights | {"base_model.model.score.weight": torch.ones(2)}, "match no parameter"),
            (lambda weights: {name: torch.cat([tensor, tensor]) for name, tensor in weights.items()}, "size mismatch"),
            (
                lambda weights: {
                    name.replace(".model.", ".model.talker.", 1): tensor for name, tensor in weights.items()
                },
                "changes no audio or language module",
            ),
        ],
    ),
)
def test_an_adapter_that_cannot_be_fully_applied_is_rejected(transform, cause, peft, tiny_checkpoint, tmp_path):
    save_qwen2_audio_adapter(peft, tiny_checkpoint, tmp_path)
    update_weights(tmp_path / "adapter_model.safetensors", transform)
    with pytest.raises(TadError, match=cause):
        run_model(tiny_checkpoint, peft=tmp_path)


def test_an_adapter_is_applied_to_offloaded_layers(peft, tiny_checkpoint, create_tiny_checkpoint, tmp_path):
    expected = save_qwen2_audio_adapter(peft, tiny_checkpoint, tmp_path)
    offload_options = {"device_map": OFFLOAD_DEVICE_MAP, "offload_folder": tmp_path / "offload"}
    assert_same_responses(run_model(tiny_checkpoint, peft=tmp_path, **offload_options), expected)
    phi_checkpoint = create_tiny_checkpoint("phi4_multimodal")
    module_devices = dict.fromkeys(("embed_tokens", "embed_tokens_extend", "norm", "rotary_emb"), "cpu") | {
        "layers": "disk"
    }
    offload_options["device_map"] = {f"model.{name}": device for name, device in module_devices.items()} | {
        "lm_head": "cpu"
    }
    assert_same_responses(run_model(phi_checkpoint, **offload_options), run_model(phi_checkpoint))


@pytest.mark.slow
def test_an_adapter_directory_loads_its_base_and_names_the_run(peft, tiny_checkpoint, tmp_path, questions):
    adapter = tmp_path / "adapter"
    expected = save_qwen2_audio_adapter(peft, tiny_checkpoint, adapter)
    assert_same_responses(run_model(adapter), expected)
    for arguments in ({"pretrained": str(adapter)}, {"pretrained": tiny_checkpoint, "peft": str(adapter)}):
        metadata = run_lm_eval(arguments, metadata={"questions": questions}, limit=1)["config"]["tad_eval"]
        assert (metadata["name"], metadata["base_model"]) == (str(adapter), tiny_checkpoint)
        assert metadata["peft"].startswith("xxh")


def test_base_revision_of_an_adapter_is_used_with_pretrained_and_with_peft(
    peft, tiny_checkpoint, offline_cache, tmp_path
):
    pinned = "a" * 40
    latest = "c" * 40
    name = add_to_hub_cache(tiny_checkpoint, "lab/tiny", offline_cache, latest)
    shutil.copytree(tiny_checkpoint, offline_cache / "models--lab--tiny/snapshots" / pinned)
    adapter = tmp_path / "adapter"
    peft.LoraConfig(base_model_name_or_path=name, revision=pinned).save_pretrained(adapter)
    for arguments, expected in (
        ({"pretrained": adapter}, pinned),
        ({"pretrained": name, "peft": adapter}, pinned),
        ({"pretrained": name, "peft": adapter, "revision": "main"}, latest),
    ):
        assert LocalBackend(arguments).checkpoint.get_versions()["weights"] == expected


def test_shards_in_a_subdirectory_are_hashed(tmp_path):
    (tmp_path / "shards").mkdir()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "shards/1.safetensors"}}))
    versions = set()
    for content in (b"first", b"second"):
        (tmp_path / "shards/1.safetensors").write_bytes(content)
        versions.add(ModelSource(str(tmp_path)).version)
    assert len(versions) == 2


def test_a_checkpoint_with_a_builtin_adapter_is_validated_and_loads_from_the_hub(
    create_tiny_checkpoint, offline_cache, tmp_path
):
    directory = shutil.copytree(create_tiny_checkpoint("granite_speech"), tmp_path / "granite")
    update_json(directory / "adapter_config.json", base_model_name_or_path="lab/a-text-model")
    assert_same_responses(
        run_model(add_to_hub_cache(directory, "lab/granite", offline_cache, "c" * 40)),
        run_model(create_tiny_checkpoint("granite_speech")),
    )
    update_weights(
        directory / "model.safetensors",
        lambda weights: {name: tensor for name, tensor in weights.items() if "projector" not in name},
    )
    with pytest.raises(TadError, match="would be random"):
        run_model(directory)


@pytest.mark.parametrize(
    ("family", "skipped_modules", "legacy_names"),
    mark_slow_after(
        1,
        [
            ("qwen2_audio", ["lm_head", "model.audio_tower"], ["language_model.lm_head", "audio_tower"]),
            ("qwen2_5_omni", ["lm_head", "thinker.model.audio_tower"], ["thinker.lm_head", "thinker.audio_tower"]),
            ("qwen2_5_omni", ["lm_head"], ["lm_head", "thinker.audio_tower"]),
        ],
    ),
)
def test_a_quantized_checkpoint_keeps_its_skipped_modules(family, skipped_modules, legacy_names, tmp_path, monkeypatch):
    """`legacy_names` are in the saved config. Only `skipped_modules` were actually left unquantized."""
    pytest.importorskip("bitsandbytes")
    # bitsandbytes takes weights in blocks of 64.
    monkeypatch.setattr(
        tiny_models, "TEXT_CONFIG", tiny_models.TEXT_CONFIG | {"hidden_size": 64, "intermediate_size": 128}
    )
    monkeypatch.setattr(
        tiny_models, "WHISPER_CONFIG", tiny_models.WHISPER_CONFIG | {"d_model": 64, "encoder_ffn_dim": 64}
    )
    directory = tiny_models.save_checkpoint(family, tmp_path / "wide")
    torch.save({}, directory / "spk_dict.pt")  # a whole Omni model requires this file
    processor = LocalBackend({"pretrained": directory}).checkpoint.processor
    config = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped_modules)
    loader = tf.AutoModelForMultimodalLM if family == "qwen2_audio" else tf.Qwen2_5OmniForConditionalGeneration
    quantized_model = loader.from_pretrained(directory, quantization_config=config, device_map="cpu")
    quantized_model.save_pretrained(tmp_path / "saved")
    update_json(
        tmp_path / "saved/config.json", quantization_config=config.to_dict() | {"llm_int8_skip_modules": legacy_names}
    )
    backend = LocalBackend({"pretrained": tmp_path / "saved", "processor": str(directory)})
    actual = run_methods(backend, REQUESTS)
    assert backend.model.is_quantized
    assert backend.get_runtime_metadata().engine == "shared"
    for key, expected in run_model(quantized_model, processor=processor, engine="plain").items():
        assert actual[key].evidence["margin_audio"] == pytest.approx(expected.evidence["margin_audio"], abs=0.1)
