// The three views that the URL fragment selects: the overview, a leaderboard, and a run with its answers.

// Further curves are collapsed at first.
const MAX_OPEN_CURVES = 2;

const main = document.querySelector("main");
const reportTitle = document.title;
const getFigures = (leaderboard, model) => leaderboard.figures.find(([name]) => name === model)?.[1] ?? [];
const createSummaryText = ({ conclusion, details }) => [createElement("b", { class: "conclusion" }, conclusion), " ", details];
const createNote = (...children) => createElement("p", { class: "note" }, children);
const createSection = (title, ...children) => createElement("section", {}, createElement("h2", {}, title), children);

function createFilterControls(tables) {
  const rows = tables.flatMap((table) => table.rows).filter((row) => !row.is_baseline);
  const { models, methods } = getState();
  // A filter from another view is shown even if no row here has its method.
  const names = [...new Set([...rows.map((row) => row.method), methods].filter(Boolean))].sort();
  const controls = [
    createSearchBox("Models", "models", "Name, name, …", renderFilteredElements),
    createSelect("Method", "methods", [["", "All"], ...names.map((name) => [name, name])], renderFilteredElements),
  ];
  return Boolean(rows.length > 1 || models || methods) && createElement("div", { class: "filters" }, controls);
}

// With a model filter, each matching model has its own sentences. The figure is that of the best matching model.
function createMethodSection(summaries, scope, table, leaderboard) {
  const list = createFilteredElement("ul", { class: "summaries" }, () => {
    const { models, methods } = getState();
    const hasModelFilter = parseQuery(models).length > 0;
    const matches = hasModelFilter ? summaries.entries.filter(createRowFilter()) : summaries.methods.filter(({ method }) => !methods || method === methods);
    const items = matches.map((summary) => createElement("li", {}, createSummaryText(summary)));
    return items.length ? items : createElement("li", {}, "No method besides default decoding matches the filter.");
  });
  const figure = createFilteredElement("div", {}, () => {
    const model = table.rows.filter(createRowFilter()).find((row) => !row.is_baseline)?.model;
    const figures = getFigures(leaderboard, model).filter(({ name }) => name === "control");
    return figures.map((figure) => createFigure(figure, `${model} on ${leaderboard.title}. `));
  });
  return summaries.methods.length > 0 && createSection(`Effect of each method ${scope}`, createElement("div", { class: "columns" }, list, figure));
}

// Shows one figure at a time, among those of the models that match the filter.
function createCurveSection({ table, figures }, index) {
  function createFigureSelector() {
    const matchesFilters = createRowFilter();
    const matches = figures.filter(({ models }) => models.some((model) => matchesFilters({ model })));
    if (matches.length === 0) return createNote("No model matches the filter.");
    const stateKey = `figure.${table.name}`;
    const figure = createElement("div", {});
    const showFigure = () => figure.replaceChildren(createFigure(matches.find(({ series }) => series === getState()[stateKey]) ?? matches[0]));
    showFigure();
    const select = createSelect("Figure of", stateKey, matches.map(({ series }) => [series, series]), showFigure);
    return [matches.length > 1 && createElement("div", { class: "filters" }, select), figure];
  }

  const createContent = () => [createFilteredElement("div", {}, createFigureSelector), createTableSection(table, "Table of the scores")];
  return createCollapsibleSection(`figures-${table.name}`, table.title, createContent, index < MAX_OPEN_CURVES);
}

function createOverview() {
  const topLeaderboard = report.leaderboards.find(({ id }) => id === report.ranking.rows[0]?.leaderboard_id) ?? report.leaderboards[0];
  const leaderboardLinks = report.leaderboards.map(({ id, title, description }) =>
    createElement("li", {}, createLink(() => ({ board: id }), {}, title), " ", createElement("span", { class: "note" }, description)),
  );
  const sharedConditions = "Runs share a leaderboard only if they have the same questions, audio, prompt, protocol and scoring rules.";
  const files = Object.fromEntries(report.files.map((file) => [file, file]));
  return [
    createElement("h1", { class: "headline" }, report.headline.conclusion),
    createElement("p", {}, report.headline.details),
    createFilterControls(report.leaderboards.map(({ tables }) => tables[0])),
    createTableSection(report.ranking),
    createMethodSection(report.summaries, report.scope, report.ranking, topLeaderboard),
    report.curves.map(createCurveSection),
    [...report.methods, ...report.prompts].map((table) => createTableSection(table)),
    createSection("Leaderboards", createNote(sharedConditions), createElement("ul", {}, leaderboardLinks)),
    report.notes.map((note) => createNote(note)),
    createNote("All leaderboards in one file: ", createDownloadLinks(files, "All leaderboards")),
  ];
}

function createLeaderboardView(leaderboard) {
  const [ranking, ...otherTables] = leaderboard.tables;
  const createTemplateSection = (name, title) => leaderboard[name] && createCollapsibleSection(name, title, () => createElement("pre", {}, leaderboard[name]));
  return [
    createElement("h1", {}, leaderboard.title),
    createNote(`${leaderboard.description}; source: ${leaderboard.source}. Select a run to see its breakdowns, figures and answers.`),
    createFilterControls([ranking]),
    createTableSection(ranking, ""),
    createMethodSection(leaderboard.summaries, `on ${leaderboard.title}`, ranking, leaderboard),
    otherTables.map((table) => createTableSection(table)),
    createTemplateSection("prompt", "Prompt template"),
    createTemplateSection("rubric", "The judge's rubric"),
  ];
}

async function loadRunView(leaderboard, run) {
  const { see = "" } = getState();
  const figures = getFigures(leaderboard, run.model);
  const summary = leaderboard.summaries.entries.find(({ model, method }) => model === run.model && method === run.method);
  const methods = leaderboard.runs.filter(({ model }) => model === run.model).map(({ method }) => method).sort();
  const views = [["", "Breakdowns"], figures.length > 0 && ["figures", "Figures"], ["answers", "Answers"]].filter(Boolean);
  // A tab keeps every filter and search.
  const createTab = (text, changes, isCurrent) => createLink((state) => ({ ...state, ...changes, page: "" }), { "aria-current": isCurrent && "page" }, text);
  const createTabList = (label, tabs) => createElement("nav", { class: "tabs", "aria-label": label }, tabs);
  const header = [
    createNote(createLink(() => ({ board: leaderboard.id }), { class: "back" }, `← ${leaderboard.title}`)),
    createElement("h1", {}, run.model, " ", createElement("span", { class: "method" }, run.method), createFlags(run.flags)),
    createTabList("Methods", methods.map((method) => createTab(method, { method }, method === run.method))),
    summary && createElement("p", {}, createSummaryText(summary)),
    createTabList("Views", views.map(([name, text]) => createTab(text, { see: name }, name === see))),
  ];
  if (see === "figures") {
    const gallery = createElement("div", { class: "gallery" }, figures.map((figure) => createFigure(figure)));
    return () => [header, createNote("The figures show all of this model's methods."), gallery];
  }
  const answers = await loadData(run.answers);
  if (see === "answers") {
    const questions = await loadData(leaderboard.questions);
    return () => [header, createAnswerList({ ...questions.columns, ...answers.columns }, run)];
  }
  const note = "A number that is a link lists its answers. Intervals are 95% confidence intervals, clustered by clip.";
  return () => [header, createNote(answers.tables.length ? note : "This task has no breakdowns."), answers.tables.map((table) => createTableSection(table))];
}

function renderNavigation(currentId) {
  const links = [{ task: "Overview" }, ...report.leaderboards].map(({ task, variant, id }) =>
    createLink(() => ({ board: id }), { "aria-current": id === currentId && "page" }, task, " ", createElement("small", {}, variant)),
  );
  const navigation = document.querySelector("header nav");
  navigation.replaceChildren(...links);
  navigation.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
}

// Resolves to a function that creates the view's elements, once its data is loaded.
async function loadView({ board, model, method }) {
  if (!board) return createOverview;
  const leaderboard = report.leaderboards.find(({ id }) => id === board);
  if (!leaderboard) throw new Error(`This report has no leaderboard ${board}.`);
  if (model === undefined) return () => createLeaderboardView(leaderboard);
  const run = leaderboard.runs.find((candidate) => candidate.model === model && candidate.method === method);
  if (!run) throw new Error(`${leaderboard.title} has no run with model=${model} and method=${method}.`);
  return loadRunView(leaderboard, run);
}

async function renderView(event) {
  const state = getState();
  const hash = location.hash;
  const createView = await loadView(state).catch((error) => () => createElement("p", { role: "alert" }, error.message));
  if (location.hash !== hash) return; // the user navigated away during loading
  main.replaceChildren(createElement("div", {}, createView()));
  renderNavigation(state.board);
  document.title = [state.model, state.board, reportTitle].filter(Boolean).join(" · ");
  if (event) {
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
}

addEventListener("hashchange", renderView);
addEventListener("beforeprint", () => main.querySelectorAll("details.glossary").forEach((glossary) => (glossary.open = true)));
renderView();
