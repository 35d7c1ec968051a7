# The generative half of AudioCaps-Hallucination (Kuan, Huang and Lee, 2024): five captioning prompts for each clip.
task: audiocaps_hall_captions
class: !function tad_eval.harness.task.CaptionTask
dataset_path: kuanhuggingface/audiocaps_hallucination
dataset_kwargs: {revision: 89ecbf42744b923421e14dff2ae484d015d88391}
test_split: test
columns: {clip: youtube_id, sounds: label, captions: caption}
audio_source: !function tad_eval.benchmarks.audiocaps.clips
audio_is_named: true
questions:
  - Describe the audio.
  - What do you hear?
  - What can be inferred from the audio?
  - This is a sound of
  - "Generate audio caption:"
doc_to_audio: clip
doc_to_target: sounds
generation_kwargs: {max_gen_toks: 256}
metadata: {version: 1}
