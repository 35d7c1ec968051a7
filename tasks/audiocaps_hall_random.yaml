# AudioCaps-Hallucination (Kuan, Huang and Lee, 2024). Negatives are sampled uniformly.
task: audiocaps_hall_random
class: !function tad_eval.harness.task.YesNoTask
dataset_path: kuanhuggingface/AudioHallucination_AudioCaps-Random
test_split: test
columns: {id: entry_id, audio: audio_index, question: prompt_text, object: object, label: label}
# The clips are in a separate data set. Their sound labels determine label_corrected.
audio_source: !function tad_eval.benchmarks.audiocaps.clips
clip_sounds: !function tad_eval.benchmarks.audiocaps.clip_sounds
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
  - metric: acc_corrected
  - metric: f1_corrected
  - metric: balanced_acc_corrected
  - metric: hallucination_rate_corrected
  - metric: miss_rate_corrected
  - metric: auc_corrected
generation_kwargs: {max_gen_toks: 256}
metadata: {version: 1}
