# Questions about synthetic clips, which require no download.
task: tad_demo
include: _yes_no_base
custom_dataset: !function tad_eval.benchmarks.demo.load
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
