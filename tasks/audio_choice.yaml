# Custom multiple-choice questions, from --metadata questions=FILE.
task: audio_choice
include: _choice_base
custom_dataset: !function tad_eval.benchmarks.own.load_choices
