// Shared by the other scripts: the report's data, the view state in the URL fragment, and DOM helpers.

const report = JSON.parse(document.getElementById("report").textContent);
// The model of a baseline that has none, as in reports/answer_types.py.
const NO_MODEL = "—";

// String children become text nodes, so no name or response is ever parsed as HTML.
function createElement(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

// The keys are part of the URLs that people share. `board` is a leaderboard's id, and `see` a run's tab.
const getState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function createUrl(state) {
  return "#" + new URLSearchParams(Object.entries(state).filter(([, value]) => value != null && value !== ""));
}

// Stores a sort order or a filter in the URL, without adding a history entry.
function updateState(changes) {
  history.replaceState(null, "", createUrl({ ...getState(), ...changes }));
  const state = getState();
  for (const link of document.querySelectorAll("a")) link.updateUrl?.(state);
}

// Links to another view, and keeps the model and method filters. `getTarget` maps the current state to that view's.
function createLink(getTarget, attributes, ...children) {
  const link = createElement("a", attributes, children);
  link.updateUrl = (state) => link.setAttribute("href", createUrl({ ...getTarget(state), models: state.models, methods: state.methods }));
  link.updateUrl(getState());
  return link;
}

// An element whose children are created again whenever `renderFilteredElements` is called.
function createFilteredElement(tag, attributes, createChildren) {
  const element = createElement(tag, { ...attributes, "data-filtered": true });
  element.render = () => element.replaceChildren(...[createChildren()].flat(Infinity).filter(Boolean));
  element.render();
  return element;
}

const renderFilteredElements = () => document.querySelectorAll("[data-filtered]").forEach((element) => element.render());

// The terms of a search box, which are separated by commas.
const parseQuery = (query = "") => query.split(",").map((term) => term.trim().toLowerCase()).filter(Boolean);
const matchesQuery = (text, terms) => terms.length === 0 || terms.some((term) => text.toLowerCase().includes(term));

// Returns whether a row's model and method pass the filters. A comparison passes if either of its sides does.
function createRowFilter() {
  const { models, methods } = getState();
  const terms = parseQuery(models);
  return ({ model, method, minus_model = model, minus_method = method, is_baseline }) => {
    if (model === undefined || model === NO_MODEL) return true;
    const isModelMatch = matchesQuery(model, terms) || matchesQuery(minus_model, terms);
    return isModelMatch && (!methods || is_baseline || method === undefined || [method, minus_method].includes(methods));
  };
}

// A section whose content is created when it is first opened. The URL stores whether it is open.
function createCollapsibleSection(name, title, createContent, isOpenByDefault = false) {
  const stateKey = `open.${name}`;
  const open = (getState()[stateKey] ?? (isOpenByDefault ? "1" : "0")) === "1";
  const details = createElement("details", { class: "collapsible", open }, createElement("summary", {}, createElement("h2", {}, title)));
  const addContent = () => details.open && details.children.length === 1 && details.append(createElement("div", {}, createContent()));
  addContent();
  details.ontoggle = () => {
    if (details.isConnected) updateState({ [stateKey]: details.open === isOpenByDefault ? "" : Number(details.open) });
    addContent();
  };
  return details;
}

function createDownloadLinks(files, title) {
  const links = Object.entries(files).map(([format, href]) =>
    createElement("a", { href, download: true, "aria-label": `${title} as ${format}` }, format),
  );
  return createElement("span", { class: "files" }, links);
}

function createSelect(label, name, options, onChange) {
  const selectedValue = getState()[name] ?? "";
  const items = options.map(([value, text]) => createElement("option", { value, selected: value === selectedValue }, text));
  const onchange = (event) => (updateState({ [name]: event.target.value }), onChange());
  return createElement("label", {}, label, createElement("select", { name, onchange }, items));
}

function createSearchBox(label, name, placeholder, onChange) {
  const oninput = (event) => (updateState({ [name]: event.target.value }), onChange());
  return createElement("label", {}, label, createElement("input", { type: "search", name, placeholder, value: getState()[name], oninput }));
}

function createFigure({ caption, files }, captionPrefix = "") {
  const image = createElement("img", { src: files.SVG, alt: captionPrefix + caption });
  const scroller = createElement("div", { class: "figure-container" }, image);
  return createElement("figure", {}, scroller, createElement("figcaption", {}, captionPrefix, caption, " ", createDownloadLinks(files, "The figure")));
}
