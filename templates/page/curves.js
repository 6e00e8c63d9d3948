// Training curves. A run alone has a colour for each split, and several have one each.

const SPLITS = { train: "training", val: "validation", test: "test" };
const FEW_POINTS = 40;
const MOST_MARKERS = 200;
const COUNTS = ["errors", "unscored"];

// Asks only for the steps that it lacks. A run's test adds to earlier steps, but also changes its status.
class CurvesPanel extends Panel {
  async answer([[question, params]], request, fresh) {
    const lines = new Map(fresh ? [] : this.lines);
    const since = Object.create(null);
    for (const { run, x } of lines.values()) since[run] = Math.max(since[run] ?? 0, x.at(-1));
    for (const line of await ask(question, { ...params, since }, request)) {
      const key = JSON.stringify([line.run, line.source, line.split, line.metric]);
      const { x = [], y = [] } = lines.get(key) ?? {};
      const kept = x.filter((step) => step < line.x[0]);
      lines.set(key, { ...line, x: kept.concat(line.x), y: y.slice(0, kept.length).concat(line.y) });
    }
    this.lines = lines;
    return [[...lines.values()]];
  }
}

function shadeOf({ run, split, candidate }) {
  if (candidate) return colour(address.runs.length - 2 + candidate);
  return colour(address.runs.length > 1 ? address.runs.indexOf(run) : Object.keys(SPLITS).indexOf(split));
}

function overlaid(lines) {
  return address.runs.length > 1 || lines.some((line) => line.candidate);
}

function splitLegend(lines) {
  const several = overlaid(lines);
  const splits = Object.keys(SPLITS).filter((split) => lines.some((line) => line.split === split));
  const runs = address.runs.length > 1 ? [...Map.groupBy(lines, (line) => line.run)] : [];
  return legend([
    ...runs.map(([run, [line]]) => [run, shadeOf(line)]),
    ...splits.map((split) => [SPLITS[split], several ? themed("faint") : shadeOf({ split }), split]),
  ]);
}

function within(line, first, last) {
  const inside = (_, place) => line.x[place] >= first && line.x[place] <= last;
  return { ...line, x: line.x.filter(inside), y: line.y.filter(inside) };
}

function movingMean(values) {
  const half = Math.min(50, Math.ceil(values.length / FEW_POINTS));
  return values.map((_, place) => mean(values.slice(Math.max(0, place - half), place + half + 1).filter(known)));
}

// A long line is drawn faintly, under its moving mean.
function tracesOf(line) {
  const color = shadeOf(line);
  const { x, y, split } = line;
  const many = x.length > FEW_POINTS;
  const hovertemplate = `<b>%{y:.6~g}</b> at step %{x}<br>${line.run}, ${SPLITS[split]}<extra></extra>`;
  const trace = { x, y, hovertemplate, meta: { run: line.run, split, source: line.source } };
  if (split === "test") return [{ ...trace, mode: "markers", marker: { color, symbol: "diamond", size: 10 } }];
  if (split === "val" && x.length <= MOST_MARKERS) {
    return [{ ...trace, mode: "lines+markers", line: { color, width: 1.5, dash: "dot" }, marker: { color, size: many ? 3 : 7 } }];
  }
  if (!many) return [{ ...trace, mode: "lines+markers", line: { color, width: 2 }, marker: { color, size: 4 } }];
  return [
    { ...trace, mode: "lines", line: { color, width: 1 }, opacity: 0.3 },
    { x, y: movingMean(y), mode: "lines", line: { color, width: 2, dash: split === "val" ? "dot" : "solid" }, hoverinfo: "skip" },
  ];
}

// The 95% interval of a validation's reward.
function bandOf(line, lines) {
  const [low, high] = ["ci_low", "ci_high"].map((metric) =>
    lines.find((other) => other.metric === metric && ["run", "source", "split"].every((key) => other[key] === line[key])));
  if (line.metric !== "reward" || line.split !== "val" || line.candidate || !low || !high) return [];
  const [x, y] = ["x", "y"].map((key) => low[key].concat(high[key].toReversed()));
  const fillcolor = `${shadeOf(line)}1c`;
  return [{ x, y, mode: "lines", fill: "toself", fillcolor, line: { width: x.length > 2 ? 0 : 6, color: fillcolor }, hoverinfo: "skip" }];
}

// The lines of each chart, by its title. With no source chosen, each source's reward follows the whole's.
function byChart(lines) {
  const source = address.params.source ?? null;
  const apart = (line) => !source && line.source && line.metric === "reward";
  const drawn = lines
    .filter((line) => (line.source === source || apart(line)) && !(line.split !== "train" && line.metric.startsWith("ci_")))
    .map((line) => (apart(line) ? { ...line, title: `Reward on ${line.source}`, rank: 2.1 } : line))
    .sort((a, b) => a.rank - b.rank || a.title.localeCompare(b.title));
  return [...Map.groupBy(drawn, (line) => line.title)]
    .filter(([, own]) => !COUNTS.includes(own[0].metric) || own.some((line) => line.y.some(Boolean)));
}

function zoomTo(first, last) {
  go({ from: Math.max(0, Math.floor(first)), to: Math.ceil(last) });
}

function chartGrid(charts, all, leading) {
  const end = Math.max(0, ...all.map((line) => line.x.at(-1)));
  const [first, last] = [Number(address.params.from) || 0, Number(address.params.to) || end];
  const lines = all.map((line) => within(line, first, last));
  const open = ({ x, data: { meta } }) => link([meta.run], "episodes", { step: x, split: meta.split, source: meta.source });
  const drawn = byChart(lines);
  const large = leading ? drawn.filter(([, [line]]) => line.rank <= 2).length : 0;
  const nodes = drawn.map(([title, own]) => {
    if (!charts.has(title)) charts.set(title, new Chart(title, "curve", zoomTo));
    const latest = !overlaid(own) && own.find((line) => line.split === "train")?.y.at(-1);
    const note = Number.isFinite(latest) && `latest ${Number(latest.toPrecision(4))}`;
    const traces = [...own.flatMap((line) => bandOf(line, lines)), ...own.flatMap(tracesOf)];
    return charts.get(title).draw(traces, { x: stepAxis(first, last), y: valueAxis(own.flatMap((line) => line.y)), note, open });
  });
  return [element("div.charts.large", nodes.slice(0, large)), element("div.charts", nodes.slice(large))];
}

function zoomFields() {
  const field = (name, text) => element("label", text, input(name, { type: "number", min: 0 }));
  const reset = part("span", () => given(chosen("from", "to")).length > 0 && element("a", { href: changed({ from: null, to: null }) }, "All steps"));
  return element("div.zoom", reset, field("from", "Steps"), field("to", "to"));
}

function curvesSection() {
  const [main, rest] = [new Map(), new Map()];
  const key = element("div");
  const common = { follows: "steps", patience: 0, uses: () => chosen("from", "to", "source") };
  const curves = new CurvesPanel("div.curves", {
    ...common,
    asks: () => [aboutRuns("curves")],
    draw(lines) {
      fill(key, splitLegend(lines));
      return lines.length ? chartGrid(main, lines, true) : notice("No step has been recorded yet.");
    },
  });
  const others = new CurvesPanel("div.curves", {
    ...common,
    asks: () => (address.params.metrics ? [aboutRuns("curves", { rest: true })] : null),
    draw: (lines) => chartGrid(rest, lines, false),
  });
  const toggle = part("p", () => {
    const { metrics } = address.params;
    return element("a", { href: changed({ metrics: metrics ? null : "all" }) }, metrics ? "Fewer metrics" : "All metrics");
  });
  const hint = element("span.faint", "Click a point for its episodes.", element("span.drag", " Drag to zoom."));
  return element("section", { id: "curves" }, element("div.bar", element("h2", "Curves"), key, hint, zoomFields()), curves.node, toggle, others.node);
}
