"""The report's files, and its page in Chromium and Firefox, for runs with edge cases."""

import csv
import re
import shutil
from functools import partial
from pathlib import Path
from urllib.parse import urlencode
from xml.etree import ElementTree

import pytest
from browsers import PROGRAMS, Browser, list_missing_programs
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select
from simulated_runs import simulate_runs
from support import run_cli, run_command, write_json_lines

from tad_eval import compare
from tad_eval.commands.score import score_response_file
from tad_eval.metrics.statistics.resampling import Estimate
from tad_eval.reports.rendering.latex import render_latex
from tad_eval.reports.rendering.tables import Column, Table
from tad_eval.storage.evidence import write_evidence
from tad_eval.storage.reader import find_runs

pytestmark = pytest.mark.slow

UNSAFE_TEXT = "=</script><img src=x onerror=\"document.title='x'\">|$a_{1}&\\b #%é模型\u202e"
LONG_NAME = "a-lab/" + "a-very-long-name-without-any-space" * 3
DEMO_STATE = {"board": "tad_demo"}
RUN_STATE = DEMO_STATE | {"model": UNSAFE_TEXT, "method": "tad:1"}
MOBILE_SIZE = (390, 800)
needs_poppler = pytest.mark.skipif(not shutil.which("pdftotext"), reason="poppler-utils is not installed")


def answer_yes(waveform, sampling_rate, prompt):
    return "Yes, a siren.", float(waveform.std()), 0.1


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Contains runs/ and their report/."""
    directory = tmp_path_factory.mktemp("page")
    runs_directory = directory / "runs"
    methods = ["default", "tad:1"]
    simulate_runs(runs_directory, {UNSAFE_TEXT: 1, LONG_NAME: 2.5}, methods=methods, response_suffix=UNSAFE_TEXT)
    compare([answer_yes], ["tad_demo", "tad_demo_choice", "tad_demo_captions"], runs_directory, ["default"])
    compare([answer_yes], ["tad_demo"], runs_directory, ["aad:1"])
    responses = [{"entry_id": index, "response": "Hm."} for index in range(480)]
    responses_file = write_json_lines(directory / "responses.jsonl", responses)
    score_response_file(responses_file, "tad_demo", "no-answer", runs_directory, metadata={"prompt": "paper"})
    # A partial run with one clip and one label value.
    simulate_runs(runs_directory, {"pilot": 1}, methods=methods, limit=1)
    (run,) = find_runs([runs_directory / "pilot/default"])
    write_evidence(run.read_table().drop_columns("truncated").append_column("truncated", [[True]]), run.data_files[0])
    checkpoints = {f"{LONG_NAME}-step{step}": step / 100 for step in (100, 200)} | {"b-step1": 0, "b-step2": 0.1}
    simulate_runs(runs_directory, checkpoints, methods=methods, metadata={"prompt": "aad"}, limit=200)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tad_eval.reports.rendering.figures._PRINT_DPI", 40)
        assert run_cli("report", runs_directory, "--output", directory / "report", "--audio") == 0
    return directory


def test_user_input_is_escaped_in_html_csv_and_markdown(directory):
    report = directory / "report"
    assert (report / "index.html").read_text().count("</script>") == 2
    for name in ("leaderboard.csv", "tables/overall.csv"):
        with (report / name).open() as file:
            assert f"'{UNSAFE_TEXT}" in {row["model"] for row in csv.DictReader(file)}
    assert r"\<img src=x" in (report / "leaderboard.md").read_text()


@needs_poppler
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize(("class_option", "text_width"), [("onecolumn", 345), ("twocolumn", 469)])
def test_every_latex_table_fits_the_page_at_a_readable_size(class_option, text_width, directory, tmp_path):
    files = sorted((directory / "report").rglob("*.tex"))
    columns = [Column("sound", "Sound"), *(Column(f"m{index}", f"W_{'W' * index}", "bar") for index in range(14))]
    cells = dict.fromkeys((column.key for column in columns), Estimate(-12345.678, -23456.789, 0))
    rows = [cells | {"sound": f"sound{index} {'WM' * (index % 30)}"} for index in range(245)]
    bodies = [*map(Path.read_text, files), render_latex(Table("long", LONG_NAME, UNSAFE_TEXT, columns, rows))]
    preamble = rf"\documentclass[{class_option}]{{article}}\usepackage[T1]{{fontenc}}\usepackage{{lmodern,booktabs}}"
    body = "".join(f"{body}\\clearpage\n" for body in bodies)
    (tmp_path / "all.tex").write_text(f"{preamble}\\pagestyle{{empty}}\\begin{{document}}\n{body}\\end{{document}}\n")
    run_command("pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all.tex", cwd=tmp_path, errors="replace")
    assert not re.findall("Overfull.*|Float too large.*", (tmp_path / "all.log").read_text(errors="replace"))

    run_command("pdftohtml", "-xml", "-zoom", "1", "all.pdf", cwd=tmp_path)
    root = ElementTree.parse(tmp_path / "all.xml").getroot()
    assert len(files) > 40 and min(float(font.get("size")) for font in root.iter("fontspec")) >= 7
    for page in root.iter("page"):
        boxes = [[int(text.get(name)) for name in ("left", "top", "width", "height")] for text in page.iter("text")]
        assert max(x + width for x, _, width, _ in boxes) - min(x for x, *_ in boxes) <= text_width + 1
        assert max(y + height for _, y, _, height in boxes) - min(y for _, y, *_ in boxes) <= 550
    assert set(re.findall(r"sound(\d+)", "".join(root.itertext()))) == set(map(str, range(245)))


def test_report_deletes_the_previous_reports_files_and_keeps_others(directory, tmp_path):
    report = shutil.copytree(directory / "report", tmp_path / "report")
    assert len(list(report.glob("audio/*.mp3"))) == 24
    (report / "CNAME").write_text("example.org")
    assert run_cli("report", directory / "runs/no-answer", "--output", report) == 0
    paths = [str(file) for file in report.rglob("*") if file.is_file()]
    assert (report / "CNAME").exists() and not [path for path in paths if "mp3" in path or "long-name" in path]


@pytest.fixture(scope="module", params=list(PROGRAMS))
def shared_browser(request, tmp_path_factory):
    if missing_programs := list_missing_programs(request.param):
        pytest.skip(f"{' and '.join(missing_programs)} not installed")
    browser = Browser(request.param, tmp_path_factory.mktemp("downloads"))
    with browser.driver:
        yield browser


@pytest.fixture
def browser(shared_browser):
    """A script error or a network request fails the test."""
    shared_browser.script_errors.clear()
    yield shared_browser
    urls = shared_browser.evaluate("performance.getEntriesByType('resource').map(({ name }) => name)")
    assert not shared_browser.script_errors and all(url.startswith(("file:", "data:")) for url in urls)


@pytest.fixture
def open_view(browser, directory):
    return partial(browser.open_view, directory / "report")


def read_column(browser, table_name, key, body_selector="tbody:not(.baselines)"):
    texts = browser.read_texts(f'[data-name="{table_name}"] {body_selector} td[data-key="{key}"] .estimate > span')
    return [float(text.replace("−", "-").replace(",", "")) for text in texts]


def test_overview_shows_the_ranking_and_its_glossary(browser, open_view):
    open_view()
    headline = browser.find_element("h1").text
    assert headline.startswith(f"{LONG_NAME} with tad:1 has the highest balanced accuracy on tad_demo (prompt: paper)")
    assert headline.endswith("(dataset labels).")
    ranks = read_column(browser, "overall", "rank")
    assert ranks == sorted(ranks) and ranks[0] == 1 and browser.driver.title == "Audio hallucination report"
    assert "tad_demo prompt: aad; partial: 200 questions" in browser.read_texts("header nav a")
    browser.find_element("summary", "Definitions").click()
    assert all(browser.find_element("dt", term).is_displayed() for term in ("Miss rate", "forced choice", "imported"))


def test_every_view_is_readable_on_a_mobile_viewport_and_links_to_existing_files(browser, open_view, directory):
    open_view(size=MOBILE_SIZE)
    states = [{}]
    for leaderboard_id, runs in browser.evaluate("report.leaderboards.map(({ id, runs }) => [id, runs])"):
        states.append({"board": leaderboard_id})
        states += [
            {"board": leaderboard_id, "model": run["model"], "method": run["method"], "see": tab}
            for run in runs
            for tab in ("", "figures", "answers")
        ]
    inspect_view = """(async (hash) => {
      history.replaceState(null, "", hash);
      await renderView();
      await Promise.all([...document.images].map((image) => image.decode()));
      const isClipped = (element) => element.scrollHeight > element.clientHeight + 1;
      const links = [...document.querySelectorAll("a[download], audio")];
      return {
        width: document.documentElement.scrollWidth,
        text: document.querySelector("main").innerText,
        alerts: document.querySelectorAll("[role=alert]").length,
        clippedNames: [...document.querySelectorAll(".model")].filter(isClipped).length,
        figures: [...document.images].map((image) => [image.getAttribute("src"), image.getBoundingClientRect().width]),
        urls: links.map((link) => link.getAttribute("href") ?? link.getAttribute("src")),
      };
    })(args[0])"""
    linked_files = set()
    figure_widths = {}
    for state in states:
        view = browser.evaluate(inspect_view, f"#{urlencode(state)}")
        assert view["width"] <= 390 and view["alerts"] == view["clippedNames"] == 0, state
        assert not re.search(r"\b(NaN|nan|undefined|null|false|object Object|[Bb]oards?|surely|hears)\b", view["text"])
        assert not state or all(url.endswith("mp3") or state["board"] in Path(url).name for url in view["urls"])
        linked_files.update(view["urls"])
        figure_widths.update(view["figures"])
    assert len(states) > 25 and all((directory / "report" / file).stat().st_size for file in linked_files)
    assert {file.rpartition(".")[2] for file in linked_files} == {"csv", "tex", "pdf", "svg", "png", "md", "mp3"}
    assert len(figure_widths) > 10
    for file, width in figure_widths.items():
        svg = (directory / "report" / file).read_text()
        scale = width / float(re.search(r'viewBox="0 0 ([\d.]+)', svg)[1])
        assert scale * min(map(float, re.findall(r"font(?:-size)?: ([\d.]+)px", svg))) >= 10, file


def test_downloaded_file_names_its_task(browser, open_view):
    open_view(DEMO_STATE)
    browser.find_element("a[download]", "CSV").click()
    assert browser.wait_until((browser.download_directory / "tad_demo-leaderboard.csv").exists)


def test_url_stores_the_sort_order_and_filters(browser, open_view):
    open_view(DEMO_STATE)
    browser.find_element("button", "Miss rate").send_keys(Keys.ENTER)
    descending = read_column(browser, "leaderboard", "miss_rate")
    assert len(descending) == 7 and len(read_column(browser, "leaderboard", "miss_rate", ".baselines")) == 4
    browser.press_key(Keys.ENTER)
    assert descending == sorted(descending, reverse=True) == read_column(browser, "leaderboard", "miss_rate")[::-1]

    Select(browser.find_element("select")).select_by_value("default")
    browser.find_element("input").send_keys("LONG, no-answer,")
    expected = "#board=tad_demo&sort.leaderboard=miss_rate&methods=default&models=LONG%2C+no-answer%2C"
    assert browser.evaluate("location.hash") == expected
    browser.driver.refresh()
    browser.find_element("h1")
    assert browser.read_texts('[data-name="leaderboard"] tbody:not(.baselines) .model') == [LONG_NAME, "no-answer"]


def test_model_filter_applies_to_both_sides_of_a_comparison_and_to_the_sentences(browser, open_view):
    open_view(DEMO_STATE)
    assert "2 models" in browser.read_texts(".summaries b")[-1]
    browser.find_element("summary", "Model against model").click()
    browser.find_element('[data-name="between-models"]')
    browser.find_element("input").send_keys("no-answer")
    assert browser.read_texts('[data-name="between-models"] td[data-key="minus_model"]') == ["no-answer"] * 3

    open_view()
    browser.find_element("input").send_keys("onerror")
    (conclusion,) = browser.read_texts(".summaries b")
    assert conclusion.startswith(f"For {UNSAFE_TEXT}, tad:1") and "onerror" in browser.read_texts("figcaption")[0]


def test_curve_follows_the_model_filter(browser, open_view):
    open_view()
    caption_selector = ".collapsible figcaption"
    assert [text[:11] for text in browser.read_texts(caption_selector)] == ["a-very-long"]
    Select(browser.find_element(".collapsible select")).select_by_value("b")
    assert [text[:2] for text in browser.read_texts(caption_selector)] == ["b."]
    browser.find_element("input").send_keys("long")
    assert [text[:11] for text in browser.read_texts(caption_selector)] == ["a-very-long"]


def test_filters_survive_tabs_and_going_back(browser, open_view):
    open_view(DEMO_STATE)
    browser.find_element("input").send_keys("long")
    browser.follow_link(".name a", "tad:1")
    browser.follow_link(".tabs a", "Answers")
    browser.find_element("input").send_keys("siren")
    Select(browser.find_element("select")).select_by_value("right")
    browser.follow_link(".tabs a", "default")
    assert browser.evaluate("[...document.querySelectorAll('select, input')].map((e) => e.value)") == ["right", "siren"]
    browser.find_element("input").send_keys(Keys.END + Keys.BACKSPACE * 5)
    browser.follow_link(".tabs a", "tad:1")
    assert browser.find_element("input").get_property("value") == ""
    browser.follow_link("a.back")
    assert set(browser.read_texts('[data-name="leaderboard"] .model')) == {LONG_NAME}


def test_breakdown_cell_links_to_its_answers(browser, open_view, directory):
    (run,) = (
        run for run in find_runs([directory / "runs"]) if (run.name, run.metadata.setting) == (UNSAFE_TEXT, "tad:1")
    )
    rows = run.read_rows().query("object == 'siren' and label == 'no'")
    wrong_rows = rows[rows["answer"] == "yes"]
    open_view(RUN_STATE)
    browser.find_element('input[name="search.by-sound"]').send_keys("sir")
    assert read_column(browser, "by-sound", "false_claims") == [len(wrong_rows)]
    browser.follow_link('[data-name="by-sound"] td[data-key="hallucination_rate"] a')

    assert browser.read_texts("[role=status]") == [f"{len(rows)} answers, {len(wrong_rows)} of them wrong."]
    card_text = browser.read_texts(".answers > li")[0]
    expected = wrong_rows.loc[wrong_rows["margin"].idxmax()]
    for text in (expected["question"], "onerror", f"{expected['margin']:+.2f}", f"{expected['margin_silent']:+.2f}"):
        assert text in card_text
    assert "The clip's sounds" + ", ".join(sorted(expected["audio"].split("-")[1:])) in card_text
    get_duration = """new Promise((resolve) => {
      const audio = new Audio(document.querySelector("audio").src);
      audio.onloadedmetadata = audio.onerror = () => resolve(audio.duration);
    })"""
    # Debian's Firefox needs a system library to decode MP3.
    if browser.evaluate("new Audio().canPlayType('audio/mpeg')"):
        assert browser.evaluate(get_duration) == pytest.approx(4, abs=0.2)
    browser.driver.back()
    browser.find_element('[data-name="by-sound"]')
    assert browser.read_texts('[data-name="by-sound"] td.text') == ["siren"]


@pytest.mark.parametrize(("model", "marked_count"), [(LONG_NAME, 50), ("answer_yes", 0), ("no-answer", 0)])
def test_only_responses_that_were_stopped_early_are_marked(model, marked_count, browser, open_view):
    open_view(DEMO_STATE | {"model": model, "method": "default", "see": "answers"})
    assert (len(browser.read_texts("blockquote")), len(browser.read_texts(".stop-reason"))) == (50, marked_count)


def test_response_that_reached_the_token_limit_is_marked(browser, open_view):
    open_view()
    browser.follow_link("header nav a", "partial: 1 question")
    browser.follow_link(".name a", "default")
    browser.follow_link(".tabs a", "Answers")
    assert browser.read_texts(".stop-reason") == [" … Truncated at the token limit"]


def test_caption_breakdown_cell_links_to_its_responses(browser, open_view):
    open_view({"board": "tad_demo_captions", "model": "answer_yes", "method": "default"})
    assert browser.read_texts('[data-name="by-sound"] tbody tr')[0].startswith("siren1.000")
    claim_count = int(read_column(browser, "by-sound", "false_claims")[0])
    browser.follow_link('td[data-key="false_claims"] a')
    assert browser.read_texts("[role=status]") == [f"{claim_count} answers, {claim_count} of them wrong."]
    assert set(browser.read_texts(".outcome")) == {"Mentions an absent sound"}


def test_table_header_and_name_column_are_sticky(browser, open_view):
    open_view(DEMO_STATE, (390, 500))
    container = browser.find_element(".table-container")
    browser.evaluate("args[0].scrollTo(9999, 9999)", container)
    assert container.get_property("scrollTop") > 100 and container.get_property("scrollLeft") > 100
    assert browser.find_element("thead").rect["y"] == pytest.approx(container.rect["y"], abs=3)
    assert browser.find_element("tbody .name").rect["x"] == pytest.approx(container.rect["x"], abs=3)


@pytest.mark.parametrize(("state", "table_name"), [(DEMO_STATE, "leaderboard"), (RUN_STATE, "by-sound")])
def test_keyboard_focus_is_never_hidden_by_sticky_cells(state, table_name, browser, open_view):
    open_view(state, (390, 500))
    browser.evaluate("args[0].parentNode.focus()", browser.find_element(f'[data-name="{table_name}"]'))
    is_visible = """[document.activeElement].every((element) => {
      const { left, right, top } = element.getBoundingClientRect();
      return [left + 1, right - 1].every((x) => element.contains(document.elementFromPoint(x, top + 5)));
    })"""
    for index, modifier in enumerate([None] * 17 + [Keys.SHIFT] * 16):
        browser.press_key(Keys.TAB, modifier)
        assert browser.evaluate(is_visible), index


def test_keyboard_can_skip_a_long_table(browser, open_view):
    open_view(RUN_STATE)
    browser.find_element('input[name="search.by-sound"]').send_keys(Keys.TAB)
    browser.press_key(Keys.ENTER)
    assert browser.evaluate("document.activeElement.matches('section:last-child .table-footer *')")


@needs_poppler
def test_every_printed_page_of_a_table_has_its_whole_header(browser, open_view, tmp_path):
    open_view(DEMO_STATE)
    browser.evaluate(
        "(report.leaderboards.forEach(({ tables: [t] }) => t.rows.push(...t.rows, ...t.rows)), renderView())"
    )
    run_command("pdftotext", "-l", "2", "-raw", browser.print_pdf(tmp_path / "page.pdf"))
    pages = (tmp_path / "page.txt").read_text().split("\f")[:2]
    assert all(re.search(r"Model and\s+method.*Unanswered", page, re.DOTALL) for page in pages)


def test_dark_mode_applies_only_on_screen(browser, open_view):
    if browser.name != "chromium":
        pytest.skip("Only Chromium can emulate media features.")
    open_view(DEMO_STATE)

    def get_text_color(media, color_scheme):
        features = [{"name": "prefers-color-scheme", "value": color_scheme}]
        browser.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media, "features": features})
        return browser.evaluate("getComputedStyle(document.body).color")

    assert get_text_color("screen", "dark") != get_text_color("print", "dark") == get_text_color("", "light")
