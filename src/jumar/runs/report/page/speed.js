// Where the time goes: in every step, and in those that were profiled.

const PHASES = new Map([
  ["data", ["Data", colour(1)]],
  ["sample", ["Sampling and grading", colour(2)]],
  ["pack", ["Packing", colour(6)]],
  ["score", ["Scoring", colour(5)]],
  ["forward_backward", ["Forward and backward", colour(0)]],
  ["optimizer", ["Optimiser", colour(4)]],
  ["wait", ["Waiting for other ranks", colour(3)]],
  ["replay", ["Replays", colour(7)]],
  ["other", ["Other", "var(--faint)"]],
]);
const PARTS = new Map([
  ["compute", colour(0)], ["communication", colour(3)], ["data wait", colour(1)], ["sampling", colour(2)], ["idle", "var(--faint)"],
]);

function phasesCard({ metrics }) {
  const series = [...PHASES].filter(([name]) => column(metrics, `time/${name}`)).map(([name, [label, colour]]) => ({
    label, colour, points: metrics.steps.map((step, index) => [step, metrics.values[`time/${name}`][index] ?? 0]),
  }));
  if (!series.length) return null;
  const totals = series.map(({ points }) => sum(points.map(([, seconds]) => seconds)));
  const rows = series.map(({ label, colour }, index) => [
    [swatch(colour), label], duration(totals[index] / metrics.steps.length), `${((100 * totals[index]) / sum(totals)).toFixed(1)}%`,
  ]);
  const between = [["save", "saving"], ["eval", "evaluating"]].filter(([name]) => column(metrics, `between/${name}`))
    .map(([name, doing]) => `${duration(sum(metrics.values[`between/${name}`]))} ${doing}`);
  const chart = new Stack(series, { format: (seconds, digits) => `${figure(seconds, digits)} s`, margin: 0.5 });
  return h("div.card.phases",
    h("div", h("h3", "Time by phase"), chart.node),
    h("div.numbers", table(["Phase", "A step", "Share"], rows), between.length > 0 && h("small", `Before the last step, also ${between.join(", ")}.`)),
  );
}

function speedSection(run) {
  const curves = SPEED.map(curve).filter(Boolean);
  return curves.length > 0 && [phasesCard(run), h("div.grid", curves)];
}

function profileCard({ title, ranks, slow, operators, findings }) {
  const longest = highest(ranks.map(({ split }) => sum(Object.values(split))));
  const parts = [...PARTS].filter(([part]) => ranks.some(({ split }) => split[part]));
  const rows = ranks.map(({ rank, split }) => h(rank === slow ? "div.rank.slow" : "div.rank",
    h("span", `Rank ${rank}`),
    h("span.split", parts.map(([part, paint]) =>
      h("span", { title: `${part}: ${duration(split[part])}`, style: { width: `${(100 * split[part]) / longest}%`, background: paint } }))),
  ));
  const shareOf = (part) => sum(ranks.map(({ split }) => split[part])) / sum(ranks.flatMap(({ split }) => Object.values(split)));
  const ranking = operators.map(({ name, core, seconds, calls, share }) => [
    h("code", { title: name }, name, core && ` (${core})`), whole(calls), duration(seconds),
    [bar(share / operators[0].share, colour(0)), h("span.share", `${(100 * share).toFixed(1)}%`)],
  ]);
  return h("div.card.profile",
    h("div",
      h("h3", `Profile of ${title}, ${duration(longest)}`),
      h("div.ranks", rows),
      h("p.legend", parts.map(([part, paint]) => h("span", swatch(paint), `${part} ${Math.round(100 * shareOf(part))}%`))),
      findings.map(([finding, advice]) => h("p.finding", h("b", finding), " ", advice)),
    ),
    h("div.numbers", table(["Operator", "Calls", "Time", "Share"], ranking)),
  );
}

const profileSection = (run) => run.profiles.length > 0 && run.profiles.map(profileCard);
