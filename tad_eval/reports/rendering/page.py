"""Writes a report as a static site: the page, the data that it loads on demand, and each table's and figure's files."""

import io
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import jinja2
import soundfile

from tad_eval.audio.clip import Clip
from tad_eval.metrics.task_scorer import get_metric_column
from tad_eval.paths import TEMPLATES_DIRECTORY
from tad_eval.reports.breakdowns.base import Breakdown
from tad_eval.reports.curves import Curve
from tad_eval.reports.leaderboard.entries import Entry
from tad_eval.reports.leaderboard.leaderboard import Leaderboard
from tad_eval.reports.leaderboard.ranking import Ranking
from tad_eval.reports.leaderboard.summaries import MethodSummarizer
from tad_eval.reports.plots import Plot, create_plots
from tad_eval.reports.rendering import figures, glossary
from tad_eval.reports.rendering.data_scripts import create_data_script, serialize_json
from tad_eval.reports.rendering.latex import PREAMBLE_COMMENT, render_latex
from tad_eval.reports.rendering.output_directory import StagingDirectory, create_slug, stage_report_files
from tad_eval.reports.rendering.spreadsheets import render_spreadsheets
from tad_eval.reports.rendering.tables import Table, render_csv, render_records_csv
from tad_eval.reports.report import Report
from tad_eval.storage.reader import Run

# Takes a run and clip names, and returns the clips by name.
ClipLoader = Callable[[Run, Collection[str]], Mapping[str, Clip]]

# A forked process starts at once, whereas a spawned one imports for as long as it takes to draw a few figures.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_MIN_FIGURES_PER_PROCESS = 2 if _START_METHOD == "fork" else 12
_MAX_PROCESS_COUNT = 8
_MP3_SAMPLING_RATE = 16_000


def write_report(
    report: Report, output_directory: Path, load_clips: ClipLoader | None = None, title: str | None = None
) -> None:
    """With `load_clips`, the page has audio players, and `output_directory` contains the clips."""
    clips = {
        leaderboard: load_clips(leaderboard.run, set(leaderboard.rows["audio"])) if load_clips else {}
        for leaderboard in report.leaderboards
    }
    with stage_report_files(output_directory) as directory:
        page_data = _PageWriter(directory).write_content(report, clips)
        loader = jinja2.FileSystemLoader(TEMPLATES_DIRECTORY / "report")
        environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        html = environment.get_template("index.html.jinja").render(
            title=title or "Audio hallucination report",
            headline=report.headline.conclusion,
            # Inside a script element, only "<" can close the element or open a comment.
            page_data=serialize_json(page_data).decode().replace("<", "\\u003c"),
            version=version("tad-eval"),
        )
        directory.write_file("index.html", html)


@contextmanager
def _render_plots(plots: list[Plot]) -> Iterator[Iterator[dict[str, bytes]]]:
    """Yield an iterator over each plot's files. If there are many plots, worker processes render them concurrently."""
    draw_functions = [plot.draw for plot in plots]
    process_count = min(os.cpu_count() or 1, len(plots) // _MIN_FIGURES_PER_PROCESS, _MAX_PROCESS_COUNT)
    if process_count < 2:
        yield map(figures.render_figure, draw_functions)
        return
    with ProcessPoolExecutor(process_count, get_context(_START_METHOD)) as pool:
        try:
            yield pool.map(figures.render_figure, draw_functions)
        finally:
            pool.shutdown(cancel_futures=True)


def _get_summary_data(ranking: Ranking) -> dict[str, Any]:
    summarizer = MethodSummarizer(ranking)
    return {
        "methods": [summary._asdict() for summary in summarizer.summarize_methods()],
        "entries": [summary._asdict() for summary in summarizer.summarize_entries()],
    }


def _add_labels_note(table: Table, labels_name: str) -> Table:
    return replace(table, note=f"{table.note} The table uses the {labels_name}.".lstrip()) if labels_name else table


class _PageWriter:
    """Each method writes the files of one part of the report, and returns that part's data for the page's scripts."""

    def __init__(self, directory: StagingDirectory) -> None:
        self._directory = directory
        self._audio_urls: dict[Clip, str] = {}

    def write_content(self, report: Report, clips: Mapping[Leaderboard, Mapping[str, Clip]]) -> dict[str, Any]:
        plots_by_model = {
            (leaderboard, model): list(create_plots(leaderboard, entries))
            for leaderboard in report.leaderboards
            for model, entries in leaderboard.entries_by_model.items()
        }
        all_plots = [plot for plots in plots_by_model.values() for plot in plots]
        all_plots += [plot for curve in report.curves for plot in curve.plots.values()]
        with _render_plots(all_plots) as plot_files:
            leaderboard_data = {
                leaderboard: self._write_leaderboard(leaderboard, tables, clips[leaderboard])
                for leaderboard, tables in report.tables.items()
            }
            for (leaderboard, model), plots in plots_by_model.items():
                stem = f"figures/{leaderboard.id}/{leaderboard.id}-{create_slug(model)}"
                figure_data = [self._write_figure(stem, plot, next(plot_files)) for plot in plots]
                leaderboard_data[leaderboard]["figures"].append([model, figure_data])
            curve_data = [self._write_curve(curve, plot_files) for curve in report.curves]
        files = render_spreadsheets(report) | {"leaderboard.md": report.render_markdown()}
        return {
            "headline": report.headline._asdict(),
            "summaries": _get_summary_data(report.overall.ranking),
            "scope": report.overall.scope,
            "ranking": self._write_table("tables/", report.overall_table),
            "methods": [self._write_table("tables/", table) for table in report.method_tables],
            "prompts": [self._write_table("tables/", table) for table in report.prompt_tables],
            "curves": curve_data,
            "leaderboards": list(leaderboard_data.values()),
            "notes": report.notes,
            "files": [self._directory.write_file(name, text) for name, text in files.items()],
            "glossary": glossary.DEFINITIONS,
        }

    def _write_table(self, prefix: str, table: Table, subject: str = "") -> dict[str, Any]:
        """`subject` is what the page's heading tells about the table, and its LaTeX caption must repeat."""
        is_named = not subject or table.name == "leaderboard"
        latex = render_latex(table if is_named else replace(table, title=f"{table.title}: {subject}"))
        files = {
            "CSV": self._directory.write_file(f"{prefix}{table.name}.csv", render_csv(table)),
            "LaTeX": self._directory.write_file(f"{prefix}{table.name}.tex", PREAMBLE_COMMENT + latex),
        }
        keys = {"flags", "leaderboard_id", "where", "is_baseline", "significant"}
        keys |= {column.key for column in table.columns}
        rows = [{key: value for key, value in row.items() if key in keys} for row in table.rows]
        return vars(table) | {"columns": [column._asdict() for column in table.columns], "rows": rows, "files": files}

    def _write_figure(self, stem: str, plot: Plot, images: Mapping[str, bytes]) -> dict[str, Any]:
        contents: dict[str, str | bytes] = {**images, "csv": render_records_csv(plot.data)}
        files = {
            extension.upper(): self._directory.write_file(f"{stem}-{plot.name}.{extension}", content)
            for extension, content in contents.items()
        }
        return {"name": plot.name, "caption": plot.caption, "files": files}

    def _write_curve(self, curve: Curve, plot_files: Iterator[dict[str, bytes]]) -> dict[str, Any]:
        figure_data = [
            self._write_figure(f"figures/curves/{create_slug(series)}", plot, next(plot_files))
            | {"series": series, "models": curve.models[series]}
            for series, plot in curve.plots.items()
        ]
        return {"table": self._write_table("tables/", curve.table), "figures": figure_data}

    def _write_leaderboard(
        self, leaderboard: Leaderboard, tables: list[Table], clips: Mapping[str, Clip]
    ) -> dict[str, Any]:
        builder = leaderboard.spec.breakdown_builder(leaderboard)
        rows = leaderboard.rows
        # A clip's directory may reveal details of the user's machine.
        base_names = rows["audio"].map(lambda name: name.rpartition("/")[2])
        columns = {"id": rows["id"], "clip": base_names, "question": rows["question"]}
        if clips:
            columns["audio"] = rows["audio"].map({name: self._write_audio(clip) for name, clip in clips.items()})
        url = f"answers/{leaderboard.id}/questions.js"
        # On a file:// page, browsers ignore a link's `download` name, so the file's own name has the task.
        prefix = f"tables/{leaderboard.id}/{leaderboard.id}-"
        entries = [entry for entry in (*leaderboard.entries, *leaderboard.baselines) if entry.run]
        return {
            "id": leaderboard.id,
            "title": leaderboard.title,
            "task": leaderboard.task,
            "variant": "; ".join(dict.fromkeys([leaderboard.conditions["prompt"], *leaderboard.qualifiers])),
            "description": leaderboard.description,
            "source": leaderboard.source_name,
            "prompt": leaderboard.run.task_metadata.prompt,
            "rubric": judge.rubric if (judge := leaderboard.run.task_metadata.judge) else None,
            "figures": [],
            "tables": [self._write_table(prefix, table, leaderboard.title) for table in tables],
            "summaries": _get_summary_data(leaderboard.ranking),
            "questions": self._directory.write_file(url, create_data_script(url, columns | builder.question_columns)),
            "runs": [self._write_run(leaderboard, entry, builder.create_breakdown(entry)) for entry in entries],
        }

    def _write_run(self, leaderboard: Leaderboard, entry: Entry, breakdown: Breakdown) -> dict[str, Any]:
        path = f"{leaderboard.id}/{create_slug(entry.model)}/{create_slug(entry.setting)}"
        subject = f"{entry.model} with {entry.setting} on {leaderboard.title}"
        labels_name = leaderboard.get_labels_name(leaderboard.spec.headline_metrics[0] + leaderboard.metric_suffix)
        tables = [
            self._write_table(f"tables/{path}/{leaderboard.id}-", _add_labels_note(table, labels_name), subject)
            for table in breakdown.tables
            if table.rows
        ]
        url = f"answers/{path}.js"
        assert entry.run is not None
        names = [
            "response",
            "truncated",
            "judge_reply",
            *map(get_metric_column, entry.run.task_metadata.custom_metrics),
        ]
        columns = {name: entry.rows[name] for name in names if name in entry.rows}
        script = create_data_script(url, columns | breakdown.answer_columns, tables=tables)
        return {
            "model": entry.model,
            "method": entry.setting,
            "flags": entry.flags,
            "is_server": entry.run.metadata.engine == "server",
            "answers": self._directory.write_file(url, script),
        }

    def _write_audio(self, clip: Clip) -> str:
        if clip not in self._audio_urls:
            buffer = io.BytesIO()
            soundfile.write(buffer, clip.decode(_MP3_SAMPLING_RATE).clip(-1, 1), _MP3_SAMPLING_RATE, format="MP3")
            self._audio_urls[clip] = self._directory.write_file(f"audio/{create_slug(clip.id)}.mp3", buffer.getvalue())
        return self._audio_urls[clip]
