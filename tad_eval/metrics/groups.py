"""Strict scores: a group of questions counts only if every one of its rows meets a criterion."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from tad_eval.metrics.statistics.cluster_sums import ClusterSums, sum_means


def sum_strict_scores(rows: pd.DataFrame, criteria: Mapping[str, pd.Series]) -> ClusterSums:
    """Return, for each of `criteria`, the sums for the fraction of groups in which it holds for every row.

    `rows` has the columns `audio`, `group_id` and `group_size`. A group with fewer rows than its size is left out,
    since it would pass more easily. A group on several clips is resampled with the one that comes first in `rows`.
    """
    clip_indices, clip_names = pd.factorize(rows["audio"])
    table = pd.DataFrame({name: values.to_numpy(bool) for name, values in criteria.items()})
    table = table.assign(audio=clip_indices, group_size=rows["group_size"].to_numpy())
    grouped = table.groupby(rows["group_id"].to_numpy())
    groups = grouped.min()
    groups = groups[grouped.size() == groups["group_size"]]
    clips = pd.DataFrame({"audio": np.asarray(clip_names, object)[groups["audio"].to_numpy(int)]})
    return sum_means(clips, {name: groups[name] for name in criteria})
