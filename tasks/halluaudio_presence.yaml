# HalluAudio's presence test (Zhao et al., 2026): a sound that the clip has, or one that it lacks.
task: halluaudio_presence
include: _yes_no_base
dataset_path: zhaozhao09/HalluAudio
# Its other files have other columns, so the repository cannot be loaded whole.
dataset_kwargs:
  data_files: [sound_subset/present_sound/data.parquet, sound_subset/mismatch_query/data.parquet]
test_split: train
columns: {audio: audio, question: prompt, label: reference}
read_row: !function tad_eval.benchmarks.halluaudio.read_presence_row
audio_is_named: true
doc_to_audio: audio
doc_to_target: label
prompt: none
official_rule: substring
generation_kwargs: {max_gen_toks: 256}
