// The overview: verdicts, the diagnosis, curves, and the figures behind the verdicts.

const SLICES = ["source", "scenario", "difficulty"];

// The figures of the chosen source, or else of the whole.
function ofSource(figures) {
  const { source } = address.params;
  return source ? figures.by_source?.[source] : figures;
}

function change({ delta, ci_low, ci_high }, digits) {
  const shown = Math.max(digits, decimals([delta / 10, ci_low, ci_high]));
  return [element(`b.${tone(delta)}`, signed(delta, shown)), range(ci_low, ci_high, (value) => signed(value, shown))];
}

function verdictCard(pair) {
  const found = ofSource(pair) ?? {};
  const verdict = found.worse_sources?.length ? "worse" : found.verdict;
  const digits = decimals([found.mean_a, found.mean_b]);
  const side = ({ label, policy }, value) =>
    element("div.side", element("div.label", label), element("div.figure", fixed(value, digits)), element("div.faint.policy", policy));
  const sources = Object.entries(found.by_source ?? {}).filter(([, own]) => own.verdict);
  const tasks = link(address.runs, "tasks", { pair: pair.title, ...chosen("source") });
  return element(`article.card.comparison.${verdict ?? ""}`,
    element("div.row", element("h2.verdict", found.headline ?? "no verdict"), known(found.delta) && element("span.change", "change in reward ", change(found, digits))),
    element("div.sides", { ariaLabel: pair.title }, side(pair.sides[0], found.mean_a), element("span.arrow", "→"), side(pair.sides[1], found.mean_b)),
    known(found.delta) && element("p",
      element("a", { href: tasks }, `${counted(found.tasks, "task")}: ${whole(found.gained)} gained, ${whole(found.lost)} lost`),
      element("span.faint", ` · ${pair.sides[1].split} split`),
      verdict && [" ", element("span.range", `· p = ${Number(found.p_value.toPrecision(2))}`)]),
    sources.length > 0 && element("p.row.of-sources", sources.map(([name, own]) => badge(own.verdict, `${name}: ${own.verdict}`))),
    pair.caveats.map((caveat) => element("p.caveat", prose(caveat))));
}

function rewardOf(figures, digits) {
  return [element("b", fixed(figures.mean_reward, digits)), range(figures.ci_low, figures.ci_high, (value) => fixed(value, digits))];
}

function successOf(figures, others) {
  const { success_rate: rate, success_rate_all: all } = figures;
  if (!known(rate)) return "–";
  const ofAll = all !== rate && ` of scored, ${percent(all)} of all`;
  return [element("b", percent(rate, others)), range(figures.success_low, figures.success_high, percent), ofAll];
}

function figuresTable(results) {
  const columns = results.filter(ofSource).map((result) => ({ ...result, ...ofSource(result) }));
  const all = (key) => columns.map((column) => column[key]);
  const episodes = (key, params = {}) => (column) => {
    const href = link([column.run], "episodes", { step: column.step, split: column.split, ...chosen("source"), ...params });
    return column[key] ? element("a", { href }, whole(column[key])) : "0";
  };
  const parts = [...new Set(all("parts").flatMap(Object.keys))].map((name) => {
    const digits = decimals(all("parts").map((each) => each[name]).filter(Number.isFinite));
    return [element("span.part", name), (column) => fixed(Object.hasOwn(column.parts, name) ? column.parts[name] : null, digits)];
  });
  const rows = [
    ["played by", (column) => element("span.policy", column.policy)],
    ["split", (column) => column.split],
    ["reward [95%]", (column) => rewardOf(column, decimals(all("mean_reward")))],
    ...parts,
    ["success [95%]", (column) => successOf(column, all("success_rate"))],
    ["tasks", (column) => whole(column.tasks)],
    ["episodes", episodes("episodes")],
    ["errors", episodes("errors", { outcome: "error" })],
    ["unscored", episodes("unscored", { mark: "unscored" })],
    ["reply tokens", (column) => fixed(column.mean_tokens, 1)],
  ];
  const headings = columns.map((column) => [column.label, column.caveat && [" ", badge("running", "not final")]]);
  return table("figures", ["", ...headings], rows.map(([name, cell]) => [name, ...columns.map(cell)]));
}

function sliceTable(kind, results, comparisons) {
  const slices = (figures) => (kind === "source" ? figures : ofSource(figures))?.[`by_${kind}`] ?? {};
  const of = (figures, name) => (Object.hasOwn(slices(figures), name) ? slices(figures)[name] : null);
  const names = [...new Set(results.flatMap((result) => Object.keys(slices(result))))];
  const pairs = comparisons.filter((pair) => names.some((name) => of(pair, name)));
  const row = (name) => {
    const digits = decimals(results.map((result) => of(result, name)?.mean_reward));
    const figures = (result, found = of(result, name)) => {
      if (!found) return "–";
      const without = ["errors", "unscored"].filter((key) => found[key]).map((key) => `, ${whole(found[key])} ${key}`);
      const success = known(found.success_rate) && `, ${percent(found.success_rate)} success`;
      const href = link([result.run], "episodes", { step: result.step, split: result.split, ...chosen("source"), [kind]: name });
      const about = [known(found.weight) && `weight ${trimmed(found.weight)}, `, counted(found.tasks, "task"), success, without];
      return [rewardOf(found, digits), element("div.faint", kind === "difficulty" ? about : element("a", { href }, about))];
    };
    const difference = (pair, found = of(pair, name)) =>
      found ? [change(found, digits), pair.verdict && element("div", badge(found.verdict))] : "–";
    return [name, ...results.map((result) => figures(result)), ...pairs.map((pair) => difference(pair))];
  };
  const headings = [kind, ...results.map((result) => result.label), ...pairs.map((pair) => (comparisons[1] ? pair.title : "change"))];
  return names.length > 1 && [element("h3", `Reward by ${kind}`), table(`slices.by-${kind}`, headings, names.map(row))];
}

function spreadChart(chart, results) {
  const { source } = address.params;
  const isStart = (place) => results[place + 1]?.run === results[place].run;
  const shade = (place) => colour(address.runs.indexOf(results[place].run)) + (isStart(place) ? "55" : "");
  const spread = results.flatMap((result) => result.spread);
  const [width, rewards] = [spread[0]?.width, spread.map((bin) => bin.reward)];
  const traces = results.map((result, place) => {
    const bins = [...Map.groupBy(result.spread.filter((bin) => !source || bin.source === source), (bin) => bin.reward)];
    const y = bins.map(([, parts]) => parts.reduce((sum, bin) => sum + bin.episodes, 0));
    const bar = { width: (0.9 * width) / results.length, offset: width * ((0.9 * place) / results.length - 0.45) };
    const hovertemplate = "<b>%{y}</b> episodes near %{x:.4~g}<extra></extra>";
    return { type: "bar", x: bins.map(([reward]) => reward), y, ...bar, marker: { color: shade(place) }, hovertemplate };
  });
  const open = ({ x, curveNumber }) => {
    const { run, step, split } = results[curveNumber];
    const [low, high] = [x - width / 2, x + width / 2].map((value) => Number(value.toPrecision(10)));
    return link([run], "episodes", { step, split, source, low, high });
  };
  const note = results[1] && legend(results.map((result, place) => [result.label, shade(place), "bar"]));
  return width && chart.draw(traces, { x: { range: [Math.min(...rewards) - width, Math.max(...rewards) + width] }, note, open });
}

function resultsSection(chart, { results, comparisons }) {
  const undefinedSuccess = results.some((result) => !known(result.success_rate));
  return results.length > 0 && [
    element("h2", "Results"),
    element(results.length > 2 ? "div.halves.stacked" : "div.halves", figuresTable(results), spreadChart(chart, results)),
    element("p.faint", "Means are over scored episodes, and intervals over tasks. ",
      results.some((result) => result.by_source) && "Those of a mixture weigh its sources. ",
      undefinedSuccess && prose("Where no success is shown, `--success 'NAME>=X'` defines it. "),
      address.runs.length > 2 && "Verdicts against the first run are corrected for their number (Holm); intervals are not."),
    SLICES.map((kind) => sliceTable(kind, results, comparisons)),
  ];
}

function findingCards(all) {
  const card = (run, { name, source, evidence, cure }) => element("article.card.finding",
    element("h3", address.runs.length > 1 && `${run}: `, name, source && ` on ${source}`),
    element("p", evidence),
    element("p", element("b", "Try: "), prose(cure)));
  const cards = address.runs.flatMap((run, place) => all[place].map((finding) => card(run, finding)));
  return cards.length ? cards : element("article.card.healthy", element("h3", "Diagnosis"), element("p", "None of the known faults was found."));
}

function sourceChips(runs) {
  const sources = [...new Set(runs.flatMap((run) => run.sources))];
  const chip = (source) => [source ?? "All sources", changed({ source, page: null, task: null }), address.params.source === source];
  return sources.length > 0 && part("div.sources", () => chips([undefined, ...sources].map(chip)));
}

function overview(runs) {
  if (isSweep(runs)) return sweepView();
  const follows = runs.every((run) => run.steps) ? "steps" : "episodes";
  const [figures, chart] = [element("section", { id: "results" }), new Chart("Episodes by reward", "spread")];
  const verdicts = new Panel("div.verdicts", {
    asks: () => [aboutRuns("results")],
    uses: () => chosen("source"),
    follows,
    draw(answer) {
      fill(figures, resultsSection(chart, answer));
      return answer.comparisons.map(verdictCard);
    },
  });
  const findings = new Panel("div.findings", { asks: () => [aboutRuns("findings")], follows, draw: findingCards });
  return [sourceChips(runs), element("div.summary", verdicts.node, findings.node), runs.some((run) => run.steps) && curvesSection(), figures];
}
