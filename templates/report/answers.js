// Loads a run's answers on demand, and lists those that match the current filters.

const PAGE_SIZE = 50;
const FILTER_PREFIX = "where.";
const METRIC_PREFIX = "metric_";
const dataPromises = new Map();
const resolvers = new Map();

// The JSONP callback of the scripts that reports/rendering/data_scripts.py writes.
function receiveData(url, gzipBase64) {
  const bytes = Uint8Array.from(atob(gzipBase64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  resolvers.get(url)(new Response(stream).json());
}

function loadData(url) {
  if (!dataPromises.has(url)) {
    const promise = new Promise((resolve, reject) => {
      resolvers.set(url, resolve);
      const onerror = () => reject(new Error(`${url} is missing. The page needs the report's whole directory.`));
      document.head.append(createElement("script", { src: url, onerror }));
    });
    dataPromises.set(url, promise);
  }
  return dataPromises.get(url);
}

const getValue = (column, rowIndex) => (column?.indices ? column.values[column.indices[rowIndex]] : column?.[rowIndex]);
const getColumnFilters = () => Object.entries(getState()).filter(([name]) => name.startsWith(FILTER_PREFIX));

function findMatchingRows(columns) {
  const { show = "", text = "" } = getState();
  const columnFilters = getColumnFilters();
  const isMatch = (actual, expected) => (Array.isArray(actual) ? actual.includes(expected) : String(actual) === expected);
  const containsText = (index) =>
    ["question", "response", "clip"].some((name) => String(getValue(columns[name], index)).toLowerCase().includes(text.toLowerCase()));
  const rowIndices = [...columns.id.keys()].filter(
    (index) =>
      columnFilters.every(([name, value]) => isMatch(getValue(columns[name.slice(FILTER_PREFIX.length)], index), value)) &&
      (!show || getValue(columns.wrong, index) === (show === "wrong")) &&
      (!text || containsText(index)),
  );
  // Wrong answers come first, in descending order of confidence.
  const getConfidence = (index) => Math.abs(getValue(columns.margin, index) ?? 0);
  const isWrong = (index) => getValue(columns.wrong, index) === true;
  return rowIndices.sort((a, b) => isWrong(b) - isWrong(a) || getConfidence(b) - getConfidence(a));
}

function getStopReason(row, run) {
  if (row.truncated) return "Truncated at the token limit";
  // A server's reply may have been complete, although its answer was determined earlier.
  return row.stopped && `${run.is_server ? "Possibly stopped" : "Stopped"} early, once the answer was determined`;
}

function createAnswerCard(columns, rowIndex, run) {
  const row = Object.fromEntries(Object.entries(columns).map(([name, column]) => [name, getValue(column, rowIndex)]));
  const formatSigned = (value) => (value == null ? null : (value > 0 ? "+" : "") + value.toFixed(2));
  const fields = [
    ["released" in row ? "Corrected label" : "Label", row.label],
    ["Released label", row.released === row.label ? null : row.released],
    ["Parsed answer", "answer" in row ? (row.answer ?? "no option") : null],
    ["Margin (Yes − No logit)", formatSigned(row.margin)],
    ["Audio margin", formatSigned(row.margin_audio)],
    ["Reference margin", formatSigned(row.margin_silent)],
    ["Reference answer", row.target],
    ["Verdict", row.verdict],
    ...Object.keys(row).filter((name) => name.startsWith(METRIC_PREFIX)).map((name) => [name.slice(METRIC_PREFIX.length), row[name]?.toString()]),
    ["Hallucinated", row.absent?.join(", ")],
    ["Omitted", row.missed?.join(", ")],
    ["The clip's sounds", row.sounds],
    ["Clip", row.clip],
    ["Id", String(row.id)],
  ].filter(([, value]) => value);
  const [wrongText, rightText] = "absent" in row ? ["Mentions an absent sound", "Mentions no absent sound"] : ["Wrong", "Correct"];
  // An open response without a readable judgment is neither right nor wrong.
  const outcome = row.wrong != null && createElement("span", { class: "outcome" }, row.wrong ? wrongText : rightText);
  const stopReason = getStopReason(row, run) || null;
  const items = fields.map(([term, value]) => createElement("div", {}, createElement("dt", {}, term), createElement("dd", {}, value)));
  return createElement(
    "li",
    { class: row.wrong ? "wrong" : outcome && "right" },
    createElement("p", { class: "question" }, row.question, " ", outcome),
    row.choices && createElement("p", { class: "lines note" }, row.choices),
    createElement("blockquote", { class: "lines" }, row.response || "(no text)", stopReason && createElement("span", { class: "stop-reason" }, ` … ${stopReason}`)),
    createElement("dl", {}, items),
    row.captions && createElement("details", {}, createElement("summary", {}, "Human captions"), createElement("p", { class: "lines" }, row.captions)),
    row.judge_reply && createElement("details", {}, createElement("summary", {}, "The judge's reply"), createElement("p", { class: "lines" }, row.judge_reply)),
    row.audio && createElement("audio", { controls: true, preload: "none", src: row.audio }),
  );
}

function createAnswerList(columns, run) {
  const container = createElement("div", {});

  function renderPage(page = 1) {
    updateState({ page: page > 1 ? page : "" });
    const rowIndices = findMatchingRows(columns);
    const cards = rowIndices.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE).map((index) => createAnswerCard(columns, index, run));
    const createButton = (label, target) => createElement("button", { onclick: () => (renderPage(target), container.firstChild.focus()) }, label);
    const wrongCount = rowIndices.filter((index) => getValue(columns.wrong, index)).length;
    const pageCount = Math.ceil(rowIndices.length / PAGE_SIZE);
    const counts = `${formatNumber(rowIndices.length, "count")} answers${columns.wrong ? `, ${formatNumber(wrongCount, "count")} of them wrong` : ""}.`;
    container.replaceChildren(
      createElement("p", { role: "status", tabindex: -1 }, pageCount > 1 ? `${counts} Page ${page} of ${pageCount}.` : counts),
      createElement("ol", { class: "answers" }, cards),
      createElement("p", { class: "filters" }, page > 1 && createButton("Previous", page - 1), page < pageCount && createButton("Next", page + 1)),
    );
  }

  const chips = getColumnFilters().map(([name, value]) => {
    const text = `${name.slice(FILTER_PREFIX.length).replace(/^part\d+/, "category")}: ${value}`;
    return createLink((state) => ({ ...state, [name]: "", page: "" }), { class: "chip", "aria-label": `Remove ${text}` }, `${text} ×`);
  });
  const options = [["", "All"], ["wrong", "Wrong"], ["right", "Correct"]];
  const controls = [createSelect("Show", "show", options, renderPage), createSearchBox("Search", "text", "Question, response or clip", renderPage)];
  renderPage(Number(getState().page) || 1);
  return [createElement("div", { class: "filters" }, controls, chips), container];
}
