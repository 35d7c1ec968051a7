# MMAR (Ma et al., 2025): reasoning about sound, music, speech and their mixtures.
task: mmar
include: _choice_base
dataset_path: BoJack/MMAR
columns: {audio: audio_path, question: question, choices: choices, answer: answer}
audio_source: !function tad_eval.benchmarks.choice_sets.mmar_clips
doc_to_audio: audio
doc_to_choice: choices
doc_to_target: answer
word_rule: true
breakdowns: [modality, category, sub-category]
releases: {"18565f085560": May 2025, "5c24fd8905b0": February 2026}
