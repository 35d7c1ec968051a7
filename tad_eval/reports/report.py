"""The content of a report: its leaderboards, its overall ranking, and their tables and summaries."""

from collections.abc import Mapping, Sequence

from tad_eval.reports.curves import create_curves
from tad_eval.reports.leaderboard import rankings, short_table
from tad_eval.reports.leaderboard.leaderboard import Leaderboard, create_leaderboards
from tad_eval.reports.leaderboard.overall import OverallRanking, compute_prompt_differences, select_main_leaderboards
from tad_eval.reports.leaderboard.published import create_published_table
from tad_eval.reports.leaderboard.summaries import MethodSummarizer, summarize_ranking
from tad_eval.reports.rendering.glossary import TEST_DESCRIPTION
from tad_eval.reports.rendering.tables import Table, remove_control_characters, render_markdown
from tad_eval.reports.rendering.text import render_paragraph, render_text
from tad_eval.storage.reader import Run


class Report:
    def __init__(
        self,
        runs: Sequence[Run],
        verification_levels: Mapping[Run, str] | None = None,
        tasks: Sequence[str] = (),
        with_published: bool = False,
    ) -> None:
        """`tasks` are those of the overall ranking. `with_published` adds published scores that match no run."""
        self.leaderboards, self.notes = create_leaderboards(runs, verification_levels)
        self.with_published = with_published
        self.overall = OverallRanking(self.leaderboards, tasks)
        self.prompt_differences = compute_prompt_differences(self.leaderboards)
        self.curves = create_curves(self.leaderboards)
        self.notes += self._describe_excluded_versions()
        self.headline = summarize_ranking(self.overall)
        self.method_summaries = MethodSummarizer(self.overall.ranking).summarize_methods()
        self.overall_table = rankings.create_overall_table(self.overall)
        self.method_tables = self._create_method_tables()
        self.prompt_tables = list(map(rankings.create_prompt_table, self.prompt_differences))
        self.tables = {leaderboard: self._create_leaderboard_tables(leaderboard) for leaderboard in self.leaderboards}

    def render_text(self) -> str:
        """Return the main tables, followed by the summaries, which thus stay visible in a terminal."""
        headline = f"{self.headline.conclusion} {self.headline.details}"
        conclusions = (summary.conclusion for summary in self.method_summaries)
        sentences = "\n".join(map(render_paragraph, [*self.notes, headline, *conclusions]))
        return "\n\n".join([*map(render_text, self._list_main_tables()), sentences]) + "\n"

    def render_summary(self) -> str:
        """Return one short table with every leaderboard's best entries, and at most three lines of text."""
        table = short_table.create_short_table(self.leaderboards)
        lines = [render_text(table, short_table.MAX_WIDTH)]
        if len(self.overall.leaderboards) > 1:
            lines.append(remove_control_characters(self.headline.conclusion))
        if any("change" in row or (row["rank"] and row["rank"].low < row["rank"].high) for row in table.rows):
            lines.append(f"(1–3): range of plausible ranks. *: significant change ({TEST_DESCRIPTION}).")
        omitted_counts = {
            "more row": sum(len(leaderboard.entries) for leaderboard in self.leaderboards) - len(table.rows),
            "note": len(self.notes),
        }
        if parts := [f"{count} {noun}{'s' if count > 1 else ''}" for noun, count in omitted_counts.items() if count]:
            lines.append(
                f"The report has {' and '.join(parts)}{' on excluded or rescored runs' if self.notes else ''}."
            )
        return "\n".join(lines) + "\n"

    def render_markdown(self) -> str:
        return "\n\n".join(map(render_markdown, self._list_main_tables())) + "\n"

    def _describe_excluded_versions(self) -> list[str]:
        """Return a note for each leaderboard that the overall ranking excludes for its labels or its audio."""

        def get_version(leaderboard: Leaderboard) -> tuple[str, str, str]:
            return leaderboard.task, leaderboard.questions_fingerprint, leaderboard.audio_fingerprint

        versions = set(map(get_version, self.overall.leaderboards))
        tasks = {leaderboard.task for leaderboard in self.overall.leaderboards}
        return [
            f"{leaderboard.title} has other labels or audio than the overall ranking, and is not part of it."
            for leaderboard in self.leaderboards
            if leaderboard.task in tasks and not leaderboard.run.is_partial and get_version(leaderboard) not in versions
        ]

    def _create_method_tables(self) -> list[Table]:
        overall = self.overall
        other_tasks = [leaderboard.task for leaderboard in self.leaderboards if not leaderboard.is_yes_no]
        tables = [
            rankings.create_rate_matched_table(overall.ranking, overall.scope, overall.leaderboards[0]),
            rankings.create_side_effects_table(select_main_leaderboards(self.leaderboards, other_tasks)),
        ]
        return [table for table in tables if table.rows]

    def _create_leaderboard_tables(self, leaderboard: Leaderboard) -> list[Table]:
        """The page expects the ranking to be the first table."""
        tables = [
            rankings.create_leaderboard_table(leaderboard),
            rankings.create_rate_matched_table(leaderboard.ranking, f"on {leaderboard.title}", leaderboard),
            *([] if leaderboard.is_perturbed else [create_published_table(leaderboard, self.with_published)]),
            *rankings.create_difference_tables(leaderboard),
        ]
        return [table for table in tables if table.rows]

    def _list_main_tables(self) -> list[Table]:
        names = ("leaderboard", "published")
        task_tables = [table for tables in self.tables.values() for table in tables if table.name in names]
        overall_tables = [self.overall_table] if len(self.overall.leaderboards) > 1 else []
        return [
            *task_tables,
            *self.prompt_tables,
            *(curve.table for curve in self.curves),
            *overall_tables,
            *self.method_tables,
        ]
