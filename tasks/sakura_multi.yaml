# The mean of the four tracks, as SAKURA's authors report it. The tracks share no clips.
group: sakura_multi
task: [sakura_animal_multi, sakura_emotion_multi, sakura_gender_multi, sakura_language_multi]
aggregate_metric_list:
  - {metric: acc, weight_by_size: false}
