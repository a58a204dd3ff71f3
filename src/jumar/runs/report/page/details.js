// Warnings, the recipe and the machine.

function warningsSection() {
  const notice = (run, { level, time, text, count }) => {
    const [headline, ...rest] = text.split("\n");
    const about = [runs.length > 1 && run.name, count > 1 && `${whole(count)} times`, time].filter(Boolean).join(" · ");
    return h(level === "warning" ? "div.notice" : "div.notice.bad",
      h("p", headline), h("small", about), rest.length > 0 && h("details", h("summary", "More"), h("pre", rest.join("\n").trim())));
  };
  const notices = runs.flatMap((run) => {
    const { state, message } = run.ended, text = message && asText(message);
    const end = text ? [{ level: state === "failed" ? "error" : "warning", text }] : [];
    return [...end, ...run.warnings.filter((warning) => warning.text !== text)].map((warning) => notice(run, warning));
  });
  const rest = notices.splice(4);
  return notices.length > 0 && [notices, rest.length > 0 && h("details", h("summary", `${rest.length} more`), rest)];
}

function leaves(value, key = "") {
  const isBlock = value && typeof value === "object" && (!Array.isArray(value) || value.some((item) => item && typeof item === "object"));
  return isBlock ? Object.entries(value).flatMap(([name, item]) => leaves(item, key ? `${key}.${name}` : name)) : [[key, asText(value)]];
}

function differences() {
  const settings = runs.map(({ recipe, facts }) => new Map(leaves({ ...recipe, versions: facts.versions, device_name: facts.device_name })));
  const keys = [...new Set(settings.flatMap((own) => [...own.keys()]))]
    .filter((key) => key !== "output" && new Set(settings.map((own) => own.get(key))).size > 1);
  const rows = keys.map((key) => [h("code", key), ...settings.map((own) => own.get(key) ?? "–")]);
  const heads = ["Key", ...runs.map((run) => [swatch(run.colour), run.name])];
  return card("What differs", rows.length ? table(heads, rows) : h("p.empty", "The recipes and versions are the same."));
}

function recipeSection({ yaml, facts, path }) {
  const lines = yaml.split("\n").map((line) => {
    const [, key = "", rest] = line.match(/^([ -]*[\w.]+:(?= |$))?(.*)$/s);
    return [h("span", key), rest, "\n"];
  });
  const pairs = (title, fields) => {
    const rows = leaves(fields ?? {}).filter(([, text]) => text !== "–");
    return rows.length > 0 && h("div.card.pairs", h("h3", title), table(null, rows));
  };
  const peak = facts.peak_tflops && `${figure(facts.peak_tflops)} TFLOPS, from ${asText(facts.peak_source)}`;
  return [
    runs.length > 1 && differences(),
    h("div.columns",
      card("recipe.yaml", h("pre.yaml", lines)),
      h("div",
        pairs("Run", { folder: path, device: facts.device_name ?? facts.device, ranks: facts.ranks, peak }),
        pairs("Versions", facts.versions), pairs("Kernels", facts.kernels), pairs("Environment", facts.environment))),
  ];
}
