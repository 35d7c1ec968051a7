# MMSU (Wang et al., 2025): perception of speech, and reasoning about it.
task: mmsu
include: _choice_base
dataset_path: ddwang2000/MMSU
test_split: train
columns:
  audio: audio
  question: question
  answer: answer_gt
  choice_a: choice_a
  choice_b: choice_b
  choice_c: choice_c
  choice_d: choice_d
read_row: !function tad_eval.benchmarks.choice_sets.read_mmsu_row
audio_is_named: true
doc_to_audio: audio
doc_to_choice: choices
doc_to_target: answer
prompt: mmsu
official_rule: letter
breakdowns: [category, sub-category, task_name]
