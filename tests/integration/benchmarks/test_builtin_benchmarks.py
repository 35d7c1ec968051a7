"""The built-in yes/no benchmarks, on local copies of their data sets."""

import io
import shutil
import tarfile

import pandas as pd
import pytest
from support import create_waveform, get_scores, run_lm_eval
from unit_support import needs_shared

from tad_eval import TadError
from tad_eval.audio.references import encode_wav
from tad_eval.benchmarks.audit import audit_questions
from tad_eval.harness.loading import load_benchmarks

SHORT_RESPONSES = {"gen_kwargs": "max_gen_toks=3"}


def test_paper_group_has_no_aggregate_score(tiny_checkpoint, in_small_hub):
    results = run_lm_eval({"pretrained": tiny_checkpoint}, ["tad_paper"], **SHORT_RESPONSES)
    assert "groups" not in results and not get_scores(results, "tad_paper")
    assert results["n-samples"]["clotho_aqa"]["effective"] == 8 and "acc_corrected" not in get_scores(
        results, "clotho_aqa"
    )
    random, popular = (get_scores(results, f"audiocaps_hall_{name}") for name in ("random", "popular"))
    assert (random["acc"], random["auc"]) == (random["acc_corrected"], random["auc_corrected"])
    assert popular["auc"] != popular["auc_corrected"]
    doc = results["samples"]["audiocaps_hall_popular"][0]["doc"]
    assert (doc["label"], doc["label_corrected"], len(doc["clip"])) == ("no", "yes", 32)


def test_audio_dir_replaces_the_audio_dataset(tiny_checkpoint, small_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(small_hub, tmp_path / "hub"))
    tasks = ["audiocaps_hall_random", "clotho_aqa"]
    expected = run_lm_eval({"pretrained": tiny_checkpoint}, tasks, **SHORT_RESPONSES)
    audio_table = tmp_path / "hub/kuanhuggingface/audiocaps_hallucination/test.parquet"
    for audio in pd.read_parquet(audio_table)["audio"]:
        (tmp_path / f"{audio['path'][1:-4]}_30.wav").write_bytes(audio["bytes"])
    audio_table.write_text("not to be read")
    local = run_lm_eval({"pretrained": tiny_checkpoint}, tasks, {"audio_dir": tmp_path}, **SHORT_RESPONSES)
    assert local["results"] == expected["results"]
    assert all(
        local["configs"][task]["metadata"]["tad_eval"] == expected["configs"][task]["metadata"]["tad_eval"]
        for task in tasks
    )


def test_missing_column_is_named_in_the_error(small_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(small_hub, tmp_path / "hub"))
    file = "kuanhuggingface/AudioHallucination_AudioCaps-Random/test.parquet"
    pd.read_parquet(file).rename(columns={"label": "gold"}).to_parquet(file)
    with pytest.raises(TadError, match="no column label"):
        load_benchmarks("audiocaps_hall_random", {})


@pytest.fixture
def beaf_archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    audio_directories = {
        "Object-Existence_AudioCaps-ESC50-VocalSound": "beaf_audio",
        "Temporal-Order_CompA-Order": "CompA_order_files",
        "Object-Attribute_CompA-Attribute": "CompA_attribute_files",
    }
    for name, directory in audio_directories.items():
        rows = [
            {"entry_id": index, "audio": f"{directory}/{index}.wav", "query": "Is it?", "ground_truth": label}
            for index, label in enumerate(["Yes", "No", "No", "Yes", "Yes", "No", "Yes"])
        ]
        (tmp_path / f"kuanhuggingface/Audio-Hallucination_{name}").mkdir(parents=True)
        pd.DataFrame(rows).to_parquet(f"kuanhuggingface/Audio-Hallucination_{name}/test.parquet")
        (tmp_path / "audio" / directory).mkdir(parents=True)
        for row in rows:
            (tmp_path / "audio" / row["audio"]).write_bytes(encode_wav(create_waveform(seed=row["entry_id"]), 16_000))
    (tmp_path / "kuanhuggingface/BEAF-Audio").mkdir()
    return tmp_path / "kuanhuggingface/BEAF-Audio/BEAF_Audio.tar"


def test_audio_hallucination_tasks_report_paired_metrics(tiny_checkpoint, beaf_archive):
    with tarfile.open(beaf_archive, "w") as archive:
        archive.add("audio/beaf_audio", "beaf_audio")
    for task in ("audio_hall_existence", "audio_hall_order", "audio_hall_attribute"):
        results = run_lm_eval(
            {"pretrained": tiny_checkpoint},
            [task],
            {} if "existence" in task else {"audio_dir": "audio"},
            **SHORT_RESPONSES,
        )
        samples = results["samples"][task]
        assert [sample["doc"].get("pair") for sample in samples] == [0, 0, None, None, 2, 2, None]
        assert (
            get_scores(results, task)["pair_both_right"]
            == sum(samples[index]["acc"] * samples[index + 1]["acc"] for index in (0, 4)) / 2
        )
    with pytest.raises(TadError, match="audio_dir"):
        run_lm_eval({"pretrained": tiny_checkpoint}, ["audio_hall_order"])


def test_archive_member_outside_the_directory_is_rejected(tiny_checkpoint, beaf_archive):
    with tarfile.open(beaf_archive, "w") as archive:
        archive.addfile(tarfile.TarInfo("../outside.wav"), io.BytesIO())
    with pytest.raises(TadError, match="Cannot extract"):
        run_lm_eval({"pretrained": tiny_checkpoint}, ["audio_hall_existence"])


@needs_shared
def test_audit_counts_the_wrong_labels_of_the_released_sets(all_questions_hub, monkeypatch):
    monkeypatch.chdir(all_questions_hub)
    statistics = pd.DataFrame(
        audit_questions(benchmark.questions) for benchmark in load_benchmarks("audiocaps_hall", {}).values()
    )
    assert list(statistics["Rows"]) == ["30,220", "31,376", "31,047"]
    assert list(statistics["Wrong rows"]) == ["35 (0.1%)", "16,215 (51.7%)", "12,844 (41.4%)"]
    assert list(statistics["Of those, only implied"]) == ["35", "746", "1,072"]
    assert list(statistics["Same clip and question, labelled both ways"]) == ["0", "3,441", "1,360"]
    assert list(statistics["Yes rows after correction"]) == ["15,145", "8,521", "5,278"]
    assert list(statistics["F1 of always answering No"]) == ["0.667", "0.650", "0.647"]
