// The page. With several runs, the last sections show the one that is chosen in the bar.

const shared = [["Warnings", warningsSection], ["Curves", curvesSection, curveControls], ["Evaluation", evaluationSection]];
const ofOneRun = [
  ["Speed", speedSection], ["Profile", profileSection], ["Transcripts", transcriptsSection],
  ["Previews", previewsSection], ["Recipe", recipeSection],
];
const navigation = h("nav"), chosen = h("div");

function sections(kinds, run) {
  return kinds.map(([title, build, controls]) => {
    const body = build(run), whose = run && runs.length > 1 && h("span.key", swatch(run.colour), run.name);
    return body && h("section", { id: title.toLowerCase() }, h("header", h("h2", title), whose, controls && h("div.controls", controls())), body);
  });
}

function choose(index) {
  replace(chosen, sections(ofOneRun, runs[index]));
  replace(navigation, [...document.querySelectorAll("section")].map(({ id }) => h("a", { href: `#${id}` }, id)));
}

function switchTheme() {
  const root = document.documentElement;
  root.dataset.theme = root.dataset.theme === "dark" ? "light" : "dark";
}

if (matchMedia("(prefers-color-scheme: dark)").matches) switchTheme();
document.title = `${runs.map((run) => run.name).join(", ")} · Jumar`;
fill(document.body, {}, [
  h("header.top", h("div",
    h("b", "Jumar"), navigation,
    runs.length > 1 && select("Run", runs.map((run) => run.name), 0, choose),
    h("button.theme", { click: switchTheme, title: "Light or dark", "aria-label": "Light or dark" }, h("i")))),
  h("main", overview(), sections(shared), chosen, h("footer", `Written ${report.written}. Run `, h("code", "jumar report"), " to bring it up to date.")),
  tooltip,
]);
choose(0);
