// Renders a Table of reports/rendering/tables.py. An estimate is [value, low, high].

// With more links than this, a table gets a button with which the keyboard can skip it.
const MAX_TAB_STOPS = 12;

const getPointEstimate = (cell) => (Array.isArray(cell) ? cell[0] : cell);

function formatNumber(value, format) {
  if (value == null) return "–";
  if (format === "count" || format === "rank") return value.toLocaleString("en");
  if (format === "p" && value < 0.001) return "< 0.001";
  if (format === "p" && value < 0.05 && value.toFixed(3) === "0.050") return "< 0.05";
  const digits = format === "length" ? 1 : 3;
  // Only multiples of 1/16 can be exact ties. They are rounded half to even, as in the table's files.
  const halfEven = { minimumFractionDigits: digits, maximumFractionDigits: digits, roundingMode: "halfEven" };
  const magnitude = Number.isInteger(16 * value) ? Math.abs(value).toLocaleString("en", halfEven) : Math.abs(value).toFixed(digits);
  if (Number(magnitude) === 0) return magnitude;
  return (value < 0 ? "−" : format === "difference" ? "+" : "") + magnitude;
}

// Allows a line break after each slash and underscore of a model's or a task's name.
const insertWordBreaks = (text) => text.split(/(?<=[/_])/).map((part) => [part, createElement("wbr", {})]);
const createFlags = (flags) => flags.map((flag) => [" ", createElement("span", { class: "flag" }, flag)]);

function createNameCell({ leaderboard_id: board, model, method, flags }) {
  const modelName = model !== NO_MODEL && createElement("span", { class: "model" }, insertWordBreaks(model));
  const names = [modelName, " ", createElement("span", { class: "method" }, method), createFlags(flags ? flags.split("; ") : [])];
  const content = board ? createLink(() => ({ board, model, method }), {}, names) : names;
  return createElement("th", { scope: "row", class: "name" }, content);
}

// Plots the interval as a line and the value as a dot, on the column's shared scale.
function createIntervalBar([value, low, high], [min, max]) {
  const toPercent = (number) => (100 * (number - min)) / (max - min || 1);
  const line = low != null && createElement("i", { style: `left:${toPercent(low)}%;width:${toPercent(high) - toPercent(low)}%` });
  return createElement("span", { class: "bar", "aria-hidden": "true" }, line, createElement("b", { style: `left:${toPercent(value)}%` }));
}

function createAnswersLink(row, column, text) {
  const filters = Object.entries({ ...row.where, ...column.where }).map(([name, value]) => [
    FILTER_PREFIX + name,
    value.startsWith("$") && name in column.where ? row[value.slice(1)] : value,
  ]);
  return createLink(({ board, model, method }) => ({ board, model, method, see: "answers", ...Object.fromEntries(filters) }), {}, text);
}

function createCell(row, column, scale) {
  const { key, format } = column;
  if (format === "text") return createElement("td", { class: "text", "data-key": key }, insertWordBreaks(String(row[key] ?? "")));
  if (row[key] == null) return createElement("td", {});
  const [value, low, high] = Array.isArray(row[key]) ? row[key] : [row[key]];
  const isSignificant = row.significant?.includes(key);
  const text = formatNumber(value, format) + (isSignificant ? "*" : "");
  const content = column.where && row.where ? createAnswersLink(row, column, text) : text;
  const bounds = [low, high].map((bound) => formatNumber(bound, format)).join(low < 0 || format === "difference" ? " to " : "–");
  const interval = format === "rank" ? low < high && createElement("small", {}, `(${bounds})`) : low != null && createElement("small", {}, bounds);
  const estimate = createElement("span", { class: "estimate" }, createElement("span", {}, content), " ", interval);
  const bar = format === "bar" && value != null && createIntervalBar(row[key], scale);
  const className = `number ${format}-cell${isSignificant ? " significant" : ""}`;
  return createElement("td", { class: className, "data-key": key }, createElement("div", {}, estimate, bar));
}

// `order` is a column's key, with a "-" prefix for descending order.
function sortRows(rows, order) {
  const [direction, key] = order.startsWith("-") ? [-1, order.slice(1)] : [1, order];
  return [...rows].sort((firstRow, secondRow) => {
    const [first, second] = [firstRow, secondRow].map((row) => getPointEstimate(row[key]));
    // Rows without a value go last in either direction.
    if (first == null || second == null) return (first == null) - (second == null);
    return direction * (typeof first === "string" ? first.localeCompare(second) : first - second);
  });
}

function createHeader(table, columns, onSort) {
  const stateKey = `sort.${table.name}`;
  const order = getState()[stateKey] ?? "";
  const cells = columns.map(({ key, title, format }) => {
    const [defaultOrder, reversedOrder] = format === "text" || format === "rank" ? [key, `-${key}`] : [`-${key}`, key];
    const onclick = () => {
      updateState({ [stateKey]: order === defaultOrder ? reversedOrder : defaultOrder });
      onSort(key);
    };
    const ariaSort = order === key ? "ascending" : order === `-${key}` ? "descending" : null;
    const className = key === "model" ? "name" : format === "text" ? "text" : `number ${format}-cell`;
    const createTitle = () => insertWordBreaks(key === "model" ? "Model and method" : title);
    const button = createElement("button", { onclick, "data-key": key }, createTitle());
    // Chromium does not paint a button in the header that it repeats on each printed page.
    const printedTitle = createElement("span", { class: "print-only" }, createTitle());
    return createElement("th", { scope: "col", class: className, "aria-sort": ariaSort }, button, printedTitle);
  });
  const groups = [];
  for (const { labels_name: group } of columns) {
    if (groups.at(-1)?.group === group) groups.at(-1).span += 1;
    else groups.push({ group, span: 1 });
  }
  const groupCells = groups.map(({ group, span }) => createElement(group ? "th" : "td", { colspan: span }, group));
  return createElement("thead", {}, groups.length > 1 && createElement("tr", { class: "groups" }, groupCells), createElement("tr", {}, cells));
}

function createGlossary(table) {
  const { columns, flags, baselines } = report.glossary;
  const definitions = new Map();
  const addDefinition = (term, definition) => definition && definitions.set(term, definition);
  const findTerm = (terms, text) => Object.keys(terms).find((term) => text === term || text.startsWith(term + " "));
  for (const { key, title } of table.columns) addDefinition(title, columns[key.replace(/_corrected$/, "")]);
  for (const row of table.rows) {
    for (const flag of row.flags?.split("; ") ?? []) {
      const term = findTerm(flags, flag);
      addDefinition(term, flags[term]);
    }
    if (row.is_baseline) addDefinition(row.method, baselines[findTerm(baselines, row.method)]);
  }
  const items = [...definitions].map(([term, definition]) => [createElement("dt", {}, term), createElement("dd", {}, definition)]);
  const summary = createElement("summary", {}, "Definitions");
  return items.length > 0 && createElement("details", { class: "glossary" }, summary, createElement("dl", {}, items));
}

// Browsers treat an element under the sticky header or the sticky column as visible, and do not scroll to it.
function revealFocusedElement({ currentTarget: container, target }) {
  if (target === container || !target.matches(":focus-visible")) return;
  const margin = 8;
  const cell = target.closest("td, th");
  const stickyCell = cell.parentNode.querySelector(".name, .text:first-child");
  const bounds = container.getBoundingClientRect();
  const isStickyColumn = !stickyCell || stickyCell.cellIndex >= cell.cellIndex;
  container.scrollLeft += Math.max(0, cell.getBoundingClientRect().right - bounds.left - container.clientWidth);
  const left = isStickyColumn ? bounds.left : stickyCell.getBoundingClientRect().right;
  if (stickyCell?.cellIndex > cell.cellIndex) container.scrollLeft = 0;
  else container.scrollLeft -= Math.max(0, left - cell.getBoundingClientRect().left);
  const headerBottom = container.querySelector("thead").getBoundingClientRect().bottom;
  if (cell.closest("tbody")) container.scrollTop -= Math.max(0, headerBottom + margin - target.getBoundingClientRect().top);
}

function createScrollableTable(table) {
  const columns = table.columns.filter(({ key }) => key !== "method");
  const barColumns = columns.filter(({ format }) => format === "bar");
  const barValues = table.rows.flatMap((row) => barColumns.flatMap(({ key }) => row[key] ?? [])).filter((value) => value != null);
  const scale = [Math.min(...barValues), Math.max(...barValues)];
  const createRow = (row) =>
    createElement("tr", {}, columns.map((column) => (column.key === "model" ? createNameCell(row) : createCell(row, column, scale))));
  const createDivider = (text) =>
    createElement("tr", { class: "divider" }, createElement("td", { colspan: columns.length }, createElement("span", {}, text)));

  function onSort(key) {
    container.render();
    container.querySelector(`button[data-key="${CSS.escape(key)}"]`).focus();
  }

  const attributes = { class: "table-container", tabindex: 0, role: "region", "aria-label": table.title };
  const container = createFilteredElement("div", attributes, () => {
    const terms = parseQuery(getState()[`search.${table.name}`]);
    const matchingRows = table.rows.filter(createRowFilter()).filter((row) => matchesQuery(String(row[columns[0].key]), terms));
    const rows = sortRows(matchingRows, getState()[`sort.${table.name}`] ?? "");
    const rankedRows = rows.filter((row) => !row.is_baseline).map(createRow);
    const baselineRows = rows.filter((row) => row.is_baseline).map(createRow);
    const bodies = [
      createElement("tbody", {}, rankedRows.length ? rankedRows : createDivider("No row matches the filter.")),
      baselineRows.length > 0 && createElement("tbody", { class: "baselines" }, createDivider("Baselines (not ranked)"), baselineRows),
    ];
    return createElement("table", { "data-name": table.name }, createHeader(table, columns, onSort), bodies);
  });
  container.addEventListener("focusin", revealFocusedElement);
  return container;
}

function createTableContent(table) {
  const container = createScrollableTable(table);
  const footer = createElement("div", { class: "table-footer" }, createGlossary(table), createDownloadLinks(table.files, table.title));
  const linksPerRow = table.columns.filter(({ key, where }) => where || key === "model").length;
  const skipButton = createElement("button", { class: "skip", onclick: () => footer.querySelector("summary, a").focus() }, "Skip this table");
  const searchBox = table.is_searchable && createSearchBox(table.columns[0].title, `search.${table.name}`, "Search", container.render);
  return [
    table.note && createElement("p", { class: "note" }, table.note),
    searchBox && createElement("div", { class: "filters" }, searchBox),
    linksPerRow * table.rows.length > MAX_TAB_STOPS && skipButton,
    container,
    footer,
  ];
}

function createTableSection(table, title = table.title) {
  if (!table.is_expanded) return createCollapsibleSection(table.name, title, () => createTableContent(table));
  return createElement("section", {}, title && createElement("h2", {}, title), createTableContent(table));
}
