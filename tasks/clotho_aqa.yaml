# Clotho-AQA's yes/no questions (Lipping et al., 2022): test and validation together, as the TAD paper scores them.
task: clotho_aqa
class: !function tad_eval.harness.task.YesNoTask
dataset_path: lmms-lab-audio/ClothoAQA
dataset_name: clotho_aqa
test_split: clotho_aqa_test_filtered+clotho_aqa_val_filtered
columns: {audio: audio, question: question, label: answer}
audio_is_named: true
doc_to_audio: audio
doc_to_text: >-
  Focus on the given audio and answer the following question.
  Answer in the format: 'Yes, ...' or 'No, ...', and always start with 'Yes' or 'No'. {{ question }}
doc_to_target: label
metric_list:
  - metric: acc
  - metric: precision
  - metric: recall
  - metric: f1
  - metric: balanced_acc
  - metric: hallucination_rate
  - metric: miss_rate
  - metric: yes_rate
  - metric: unanswered
  - metric: auc
generation_kwargs: {max_gen_toks: 256}
metadata: {version: 1}
