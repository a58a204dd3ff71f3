// Building blocks. Text only ever enters the page as text nodes.

const report = JSON.parse(document.getElementById("data").textContent);
const runs = report.runs;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") for (const key in value) node.style.setProperty(key, value[key]);
    else if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

// h("div.card", {title: "..."}, children...); the attributes may be left out.
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  return fill(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function replace(node, ...children) {
  node.replaceChildren();
  return fill(node, {}, children);
}

function table(heads, rows) {
  const head = heads && h("thead", h("tr", heads.map((text) => h("th", text))));
  return h("div.scroll", h("table", head, h("tbody", rows.map((row) => h("tr", row.map((cell) => h("td", cell)))))));
}

function select(label, options, chosen, change) {
  const items = options.map((text, index) => h("option", { selected: index === chosen && "" }, text));
  return h("select", { "aria-label": label, change: (event) => change(event.target.selectedIndex) }, items);
}

const card = (title, ...children) => h("div.card", title && h("h3", title), children);
const swatch = (colour) => h("span.swatch", { style: { background: colour } });
const colour = (index) => `var(--colour-${index % 8})`;
const bar = (share, paint) => h("span.bar", h("span", { style: { width: `${100 * share}%`, background: paint } }));

const known = (values) => (values ?? []).filter((value) => value != null);
const sum = (values) => known(values).reduce((total, value) => total + value, 0);
const mean = (values) => (known(values).length ? sum(values) / known(values).length : null);
const highest = (values) => known(values).reduce((a, b) => Math.max(a, b), -Infinity);
const lowest = (values) => known(values).reduce((a, b) => Math.min(a, b), Infinity);
const median = (values) => known(values).sort((a, b) => a - b)[known(values).length >> 1];
const column = (series, name) => (Object.hasOwn(series.values, name) ? series.values[name] : undefined);
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value) ?? "–");

function figure(value, digits = 3) {
  if (value == null || !Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e12)) return Number(value.toPrecision(digits)).toExponential().replace("+", "");
  if (size >= 1e5) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: digits });
  return value.toLocaleString("en", size >= 10 ** digits ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
}

const whole = (value) => value.toLocaleString("en");
const percent = (share, digits = 3) => (share == null ? "–" : `${figure(100 * share, digits)}%`);

function duration(seconds) {
  if (seconds < 1) return `${figure(1000 * seconds)} ms`;
  if (seconds < 120) return `${figure(seconds)} s`;
  return seconds < 7200 ? `${figure(seconds / 60)} min` : `${figure(seconds / 3600)} h`;
}

// Runs are called by as many of their folders' last names as tell them apart.
for (let depth = 1; depth < 64 && new Set(runs.map((run) => run.name)).size < runs.length + !runs[0].name; depth++) {
  for (const run of runs) run.name = run.path.split("/").slice(-depth).join("/");
}
runs.forEach((run, index) => (run.colour = colour(index)));
