"""`process_docs` runs without torchcodec and without the cache of `datasets`, and restores both afterwards."""

import datasets
import pytest

from tad_eval.benchmarks.loaders.hub import apply_process_docs


@pytest.fixture(params=[True, False])
def is_caching_enabled(request):
    if not request.param:
        datasets.disable_caching()
    yield request.param
    datasets.enable_caching()


def test_audio_feature_created_by_process_docs_is_not_decoded(is_caching_enabled):
    original_methods = datasets.Audio.encode_example, datasets.Audio.decode_example

    def select_first_file(dataset):
        assert not datasets.is_caching_enabled()
        dataset = dataset.cast_column("audio", datasets.Audio())
        return dataset.filter(lambda row: row["audio"] == {"bytes": None, "path": "a.wav"})

    assert len(apply_process_docs(datasets.Dataset.from_dict({"audio": ["a.wav", "b.wav"]}), select_first_file)) == 1
    assert (datasets.Audio.encode_example, datasets.Audio.decode_example) == original_methods
    assert datasets.is_caching_enabled() == is_caching_enabled
