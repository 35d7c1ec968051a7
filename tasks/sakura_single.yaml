# The mean of the four tracks, as SAKURA's authors report it. The tracks share no clips.
group: sakura_single
task: [sakura_animal_single, sakura_emotion_single, sakura_gender_single, sakura_language_single]
aggregate_metric_list:
  - {metric: acc, weight_by_size: false}
