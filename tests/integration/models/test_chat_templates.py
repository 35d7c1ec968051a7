"""A model is prompted with the chat template that it was trained with, or the run fails."""

import json
import shutil

import pytest
import tiny_models
import transformers as tf
from slow_cases import mark_slow_after
from support import assert_same_responses, create_requests, run_methods

from tad_eval import TadError
from tad_eval.backends.local import LocalBackend
from tad_eval.engine.request import SamplingParams
from tad_eval.models.loading.checkpoint import Checkpoint

REQUESTS = create_requests(SamplingParams(1))[:2]
AUDIO_TOKENS = "<|audio_bos|><|AUDIO|><|audio_eos|>"
GENERATION_PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
CONTENT = (
    f"{{% for part in m.content %}}{{{{ '{AUDIO_TOKENS}' if part.type == 'audio' else part.text }}}}{{% endfor %}}"
)


def create_template(system_prompt="Listen.", content=CONTENT, ending=GENERATION_PROMPT):
    turn = "<|im_start|>{{ m.role + '\\n' }}" + content + "{{ '<|im_end|>\\n' }}"
    return f"<|im_start|>system\n{system_prompt}<|im_end|>\n{{% for m in messages %}}{turn}{{% endfor %}}{ending}"


ADAPTER_TEMPLATE = create_template("You are the adapter.")
LAST_MESSAGE_TEMPLATE = f"{{% set m = messages[0] %}}<|im_start|>user\n{CONTENT}"
TEXT_ONLY_TEMPLATE = create_template(content="{{ m.content + ' ' }}")


def update_json(file, **fields):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))


@pytest.fixture
def base(create_tiny_checkpoint, tmp_path):
    directory = shutil.copytree(create_tiny_checkpoint("qwen2_audio"), tmp_path / "base")
    (directory / "chat_template.jinja").write_text(create_template("You are the base."))
    return directory


@pytest.fixture
def adapter(base, tmp_path):
    pytest.importorskip("peft")
    tiny_models.add_lora(tf.AutoModelForMultimodalLM.from_pretrained(base), tmp_path / "adapter")
    return tmp_path / "adapter"


def get_chat_format(backend):
    return backend.get_fingerprint().chat_format


def create_adapter_backends(base, adapter):
    """Return one backend with `adapter` as pretrained=, and one with it as peft=."""
    return LocalBackend({"pretrained": str(adapter)}), LocalBackend({"pretrained": str(base), "peft": str(adapter)})


def save_processor(base, adapter):
    tf.AutoProcessor.from_pretrained(base, chat_template=ADAPTER_TEMPLATE).save_pretrained(adapter)
    save_template(base, adapter)


def save_template(base, adapter):
    (adapter / "chat_template.jinja").write_text(ADAPTER_TEMPLATE)


def save_legacy_template(base, adapter):
    update_json(adapter / "chat_template.json", chat_template=ADAPTER_TEMPLATE)


def save_tokenizer(base, adapter):
    tf.AutoTokenizer.from_pretrained(base).save_pretrained(adapter)
    save_template(base, adapter)


def save_legacy_tokenizer(base, adapter):
    save_tokenizer(base, adapter)
    (adapter / "chat_template.jinja").unlink()
    update_json(adapter / "tokenizer_config.json", chat_template=ADAPTER_TEMPLATE)


def save_feature_extractor(base, adapter):
    tf.WhisperFeatureExtractor(128).save_pretrained(adapter)
    save_template(base, adapter)


@pytest.mark.parametrize(
    "save",
    mark_slow_after(
        1,
        [
            save_processor,
            save_template,
            save_legacy_template,
            save_tokenizer,
            save_legacy_tokenizer,
            save_feature_extractor,
        ],
    ),
)
def test_adapter_template_is_used_with_pretrained_and_with_peft(save, base, adapter):
    import peft

    base_responses = run_methods(create_adapter_backends(base, adapter)[0], REQUESTS)
    save(base, adapter)
    processor = tf.AutoProcessor.from_pretrained(base)
    processor.chat_template = ADAPTER_TEMPLATE
    peft_model = peft.PeftModel.from_pretrained(tf.AutoModelForMultimodalLM.from_pretrained(base), adapter).eval()
    expected = run_methods(LocalBackend({"pretrained": peft_model, "processor": processor}), REQUESTS)
    assert expected != base_responses

    first, second = create_adapter_backends(base, adapter)
    assert first.get_fingerprint() == second.get_fingerprint()
    assert "You are the adapter." in get_chat_format(first)
    assert_same_responses(run_methods(first, REQUESTS), expected)
    assert_same_responses(run_methods(second, REQUESTS), expected)


def test_adapter_tokenizer_and_feature_extractor_are_used_with_the_base_template(base, adapter):
    tokenizer = tf.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["trombone"])
    tokenizer.save_pretrained(adapter)
    (adapter / "chat_template.jinja").unlink()
    tf.WhisperFeatureExtractor(128, chunk_length=20).save_pretrained(adapter)
    for backend in create_adapter_backends(base, adapter):
        assert backend.prompt_builder.tokenizer.tokenize("trombone") == ["trombone"]
        assert backend.prompt_builder.window_seconds == 20
        assert "You are the base." in get_chat_format(backend)


def test_unmodified_tokenizer_template_does_not_replace_the_processor_template(base, adapter):
    update_json(base / "chat_template.json", chat_template=(base / "chat_template.jinja").read_text())
    (base / "chat_template.jinja").unlink()
    update_json(base / "tokenizer_config.json", chat_template=TEXT_ONLY_TEMPLATE)
    tf.AutoTokenizer.from_pretrained(base).save_pretrained(adapter)
    for backend in create_adapter_backends(base, adapter):
        assert "You are the base." in get_chat_format(backend)


def test_processor_argument_overrides_the_adapter_template(base, adapter):
    save_tokenizer(base, adapter)
    backend = LocalBackend({"pretrained": str(base), "peft": str(adapter), "processor": str(base)})
    assert "You are the base." in get_chat_format(backend)


@pytest.mark.parametrize(
    "family", mark_slow_after(2, [family for family in tiny_models.FAMILIES if family != "voxtral"])
)
def test_adapter_template_is_used_in_every_family(family, create_tiny_checkpoint, tmp_path):
    pytest.importorskip("peft")
    base_backend = LocalBackend({"pretrained": create_tiny_checkpoint(family)})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{create_tiny_checkpoint(family)}/{name}", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Adapter. " + base_backend.prompt_builder.processor.chat_template)
    update_json(tmp_path / "adapter_config.json", base_model_name_or_path=create_tiny_checkpoint(family))
    for backend in create_adapter_backends(create_tiny_checkpoint(family), tmp_path):
        assert get_chat_format(backend) == "Adapter. " + get_chat_format(base_backend)


def test_adapter_template_that_mistral_tokenizer_cannot_apply_is_rejected(create_tiny_checkpoint, tmp_path):
    pytest.importorskip("peft")
    shutil.copy(f"{create_tiny_checkpoint('voxtral')}/tekken.json", tmp_path)
    update_json(tmp_path / "adapter_config.json", base_model_name_or_path=create_tiny_checkpoint("voxtral"))
    expected = get_chat_format(LocalBackend({"pretrained": create_tiny_checkpoint("voxtral")}))
    assert get_chat_format(LocalBackend({"pretrained": tmp_path})) == expected
    save_template(None, tmp_path)
    with pytest.raises(TadError, match="cannot apply a Jinja template"):
        LocalBackend({"pretrained": tmp_path}).get_fingerprint()


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (create_template(ending=""), r"no generation prompt.*a reply follows .*assistant"),
        (create_template(ending="<pad>"), "no generation prompt"),
        (LAST_MESSAGE_TEMPLATE + "<|im_end|>\n", "no generation prompt"),
        (LAST_MESSAGE_TEMPLATE, "no generation prompt"),
        (TEXT_ONLY_TEMPLATE, "text-only"),
        (create_template(content="{{ m.content.strip() }}"), "text-only"),
        (create_template(content="{{ m.content }}"), "text-only"),
        (create_template(content="{{ m.content if m.content is string else '' }}"), "text-only"),
        (create_template(content=CONTENT.replace(AUDIO_TOKENS, "<sound>")), r"audio token <\|AUDIO\|>"),
        (create_template(content=AUDIO_TOKENS), "omits the user's text"),
        (create_template(content="{{ raise_exception('No audio, please') }}"), "No audio, please"),
        ("{% for m in messages %}", "TemplateSyntaxError"),
    ],
    ids=range(12),
)
def test_unusable_template_is_rejected_before_weights_load(template, cause, base, monkeypatch):
    monkeypatch.setattr(Checkpoint, "load_model", lambda self: pytest.fail("the weights were loaded"))
    (base / "chat_template.jinja").write_text(template)
    with pytest.raises(TadError, match=f"chat template of {base} .*{cause}"):
        run_methods(LocalBackend({"pretrained": str(base)}), REQUESTS)


def test_template_error_names_the_source_of_the_template(base, adapter):
    (adapter / "chat_template.jinja").write_text(create_template(ending=""))
    processor = tf.AutoProcessor.from_pretrained(base)
    processor.chat_template = create_template(ending="")
    loaded = LocalBackend({"pretrained": tf.AutoModelForMultimodalLM.from_pretrained(base), "processor": processor})
    for backend, source in zip(
        (*create_adapter_backends(base, adapter), loaded), (adapter, adapter, base), strict=True
    ):
        with pytest.raises(TadError, match=f"chat template of {source} has no generation prompt"):
            run_methods(backend, REQUESTS)


@pytest.mark.parametrize(
    "template",
    [
        create_template(ending="{{ '<|im_start|>assistant\\n' }}"),
        create_template(ending="{{ '<|im_start|>assistant\\n<think>' }}"),
        f"{{% for m in messages %}}{CONTENT}{{% endfor %}}",
        f"{{% for m in messages %}}{CONTENT}{{{{ ' Answer:' if m.role == 'user' else '<|im_end|>' }}}}{{% endfor %}}",
    ],
    ids=["unconditional header", "header and reasoning tag", "no roles", "header after each question"],
)
def test_template_that_always_starts_the_reply_is_accepted(template, base):
    (base / "chat_template.jinja").write_text(template)
    assert "<|AUDIO|>" in get_chat_format(LocalBackend({"pretrained": str(base)}))
