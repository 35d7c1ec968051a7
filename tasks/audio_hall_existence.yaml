# Object existence: whether a sound is present, before and after it is mixed in (Kuan and Lee, ICASSP 2025)
task: audio_hall_existence
class: !function tad_eval.harness.task.YesNoTask
dataset_path: kuanhuggingface/Audio-Hallucination_Object-Existence_AudioCaps-ESC50-VocalSound
test_split: test
columns: {audio: audio, question: query, label: ground_truth}
audio_source: !function tad_eval.benchmarks.sisters.beaf_clips
paired: true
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
  - metric: pair_both_right
  - metric: pair_both_wrong
  - metric: pair_only_yes_right
  - metric: pair_only_no_right
generation_kwargs: {max_gen_toks: 256}
metadata: {version: 1}
