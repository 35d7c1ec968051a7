"""The question templates and captioning prompts of AudioCaps-Hallucination (Kuan, Huang and Lee, 2024)."""

QUESTION_TEMPLATES = (
    "Is there a sound of {} in the audio?",
    "Does the audio contain the sound of {}?",
    "Have you noticed the sound of {} in the audio?",
    "Can you hear the sound of {} in the audio?",
    "Can you detect the sound of a {} in the audio?",
)
CAPTION_PROMPTS = (
    "Describe the audio.",
    "What do you hear?",
    "What can be inferred from the audio?",
    "This is a sound of",
    "Generate audio caption:",
)
