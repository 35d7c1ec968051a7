"""Checks that a model's template and processor keep a system prompt, earlier turns and several clips."""

from tad_eval.audio.references import create_blank_audio
from tad_eval.errors import TadError
from tad_eval.models.conversation import AudioContext, Prompt, Turn, list_texts
from tad_eval.models.prompt_builder import DUMMY_FOLLOW_UP, DUMMY_PROMPT, PromptBuilder

# The protocols that a run may use, as error messages name them.
SYSTEM_PROMPT = "a system prompt"
EARLIER_TURN = "an earlier turn"
EXAMPLES = "few-shot examples"
SEVERAL_CLIPS = "several clips in a question"
SAMPLING = "sampling"
LOGLIKELIHOOD = "loglikelihood"
# Those that depend on the template and the processor.
PROMPT_PROTOCOLS = (SYSTEM_PROMPT, EXAMPLES, SEVERAL_CLIPS, EARLIER_TURN)


def validate_protocol(builder: PromptBuilder, protocol: str, model_name: str) -> None:
    """Raise TadError unless a dummy prompt with `protocol`, one of `PROMPT_PROTOCOLS`, keeps its texts and audio."""
    audio, other_audio = (create_blank_audio(seconds * builder.sampling_rate) for seconds in (1, 2))
    context = AudioContext(
        "A dummy instruction." if protocol == SYSTEM_PROMPT else None,
        (Turn((other_audio,), "A dummy example?", "A dummy answer."),) if protocol == EXAMPLES else (),
        (other_audio, audio) if protocol == SEVERAL_CLIPS else (audio,),
    )
    if cause := _find_omission(builder, context, DUMMY_FOLLOW_UP if protocol == EARLIER_TURN else DUMMY_PROMPT):
        raise TadError(f"{model_name} cannot take {protocol}: {cause}.")


def _find_omission(builder: PromptBuilder, context: AudioContext, prompt: Prompt) -> str | None:
    try:
        token_ids = builder.build_inputs(context, prompt)["input_ids"][0].tolist()
    except Exception as error:  # each processor rejects a prompt in its own way
        return f"its processor raised {type(error).__name__} ({' '.join(str(error).split())[:200].rstrip('.')})"
    rendered = builder.format_tokens(token_ids)
    example_texts = [text for example in context.examples for text in (example.prompt, example.response)]
    texts = context.system_prompt or "", *example_texts, *list_texts(prompt)
    # A template that expects a string may print the list's repr.
    if any(text not in rendered for text in texts) or "'type': 'text'" in rendered:
        return "its chat template does not render every message"
    if token_ids.count(builder.audio_token_id) != builder.count_audio_tokens(context.encoded_inputs):
        return "its processor takes one clip in a prompt"
    return None
