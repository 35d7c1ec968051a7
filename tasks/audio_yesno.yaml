# Custom yes/no questions, from --metadata questions=FILE. Reports every metric that the file's columns support.
task: audio_yesno
include: _yes_no_base
custom_dataset: !function tad_eval.benchmarks.own.load
doc_to_audio: audio
doc_to_text: >-
  Focus on the given audio and answer the following question.
  Answer in the format: 'Yes, ...' or 'No, ...', and always start with 'Yes' or 'No'. {{ question }}
doc_to_target: label
generation_kwargs: {max_gen_toks: 256}
