# MMAU's test-mini (Sakshi et al., 2024): sound, music and speech.
task: mmau_test_mini
include: _choice_base
dataset_path: gamma-lab-umd/MMAU-test-mini
columns: {question: instruction, choices: choices, answer: answer}
read_row: !function tad_eval.benchmarks.choice_sets.mmau_row
audio_is_named: true
doc_to_audio: audio
doc_to_choice: choices
doc_to_target: answer
word_rule: true
breakdowns: [task, difficulty, sub-category]
releases: {"720b908f075f": v05.15.25}
