// The list of runs, and the heading of each run's views.

const DEEPEST = 4;
const STATUSES = {
  interrupted: ({ name }) => `Its process has ended. \`grpoctl resume ${name}\` goes on from where it stopped.`,
  paused: ({ name }) => `A sweep paused it before its last step and its test. \`grpoctl resume ${name}\` trains it to the end.`,
  missing: ({ name }) => `Its folder has gone, with any checkpoints. Put that back, or forget the run with \`grpoctl rm ${name}\`.`,
};

function progressOf(run) {
  if (run.kind === "sweep") return element("span.progress", run.best && element("span", "best: ", runLink(run.best)));
  const { step, episodes } = pulse[run.name] ?? run;
  const bar = run.steps && !["done", "missing"].includes(run.status) && element("progress", { max: run.steps, value: step ?? 0 });
  return element("span.progress", bar, run.steps && element("span.step", `step ${whole(step ?? 0)} of ${whole(run.steps)}`), element("span.faint", counted(episodes, "episode")));
}

function moment(time) {
  return new Date(time).toLocaleString("en", { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
}

function sparkline({ metric, values: all }) {
  const values = all.filter(known);
  if (values.length < 2) return null;
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const [svg, line] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const point = (value, place) => `${(100 * place) / (values.length - 1)},${high > low ? 26 - (24 * (value - low)) / (high - low) : 14}`;
  svg.setAttribute("viewBox", "0 0 100 28");
  line.setAttribute("points", values.map(point).join(" "));
  return element(`span.spark.${metric}`, { title: `Training ${metric}, from ${fixed(values[0])} to ${fixed(values.at(-1))}` }, fill(svg, line));
}

// Each run under its sweep or its parent, and the family with the latest run first.
function asTree(runs) {
  const names = new Set(runs.map((run) => run.name));
  const children = Map.groupBy(runs, (run) => [run.sweep, run.parent].find((name) => names.has(name)) ?? null);
  const family = (run, depth) => [{ ...run, depth }, ...(children.get(run.name) ?? []).flatMap((child) => family(child, depth + 1))];
  const order = new Map(runs.map((run, place) => [run.name, place]));
  const latest = (members) => Math.max(...members.map((run) => order.get(run.name)));
  return (children.get(null) ?? []).map((run) => family(run, 0)).sort((a, b) => latest(b) - latest(a)).flat();
}

function picked() {
  return address.params.pick?.split(",") ?? [];
}

// A training run without a final test shows its latest validation.
function resultOf(run, digits) {
  if (!known(run.mean_reward)) {
    return run.validation && [fixed(run.validation[1], digits), element("div.faint", `val at step ${whole(run.validation[0])}`)];
  }
  const without = ["errors", "unscored"].filter((key) => run[key]).map((key) => `${whole(run[key])} ${key}`);
  return [
    element("b", fixed(run.mean_reward, digits)),
    element("div.faint", [known(run.success_rate) && `${percent(run.success_rate)} success`, ...without].filter(Boolean).join(", ")),
    run.worse_sources.length > 0 && element("div.faint.down", `worse on ${run.worse_sources.join(", ")}`),
  ];
}

function runRow(run, digits) {
  const onchange = ({ target }) => go({ pick: (target.checked ? [...picked(), run.name] : picked().filter((name) => name !== run.name)).join(",") }, true);
  const box = !stored && run.kind !== "sweep" && keyed(run.name, element("input", { type: "checkbox", checked: picked().includes(run.name), ariaLabel: `Compare ${run.name}`, onchange }));
  const origin = run.parent && ` · from ${run.parent}${known(run.parent_step) ? `@${run.parent_step}` : ""}`;
  return element("div.run",
    element("span.pick", box),
    element(`div.name.${run.depth ? "child" : ""}`, { style: `--depth: ${Math.min(run.depth, DEEPEST)}` },
      element("a", { href: link([run.name]) }, run.name), element("div.faint.about", `${run.kind} in ${run.env}`, origin)),
    element("span.status", badge(run.status)),
    progressOf(run),
    element("span.trend", sparkline(run.trend)),
    element("span.result", resultOf(run, digits)),
    element("span.model.faint", element("div", run.model), element("div", moment(run.created_at))));
}

function runsView() {
  function draw(runs) {
    if (!runs.length) return notice(prose("There are no runs yet. Start one, such as `grpoctl demo`, and it will show here."));
    const sought = folded(address.params.find ?? "");
    const found = runs.filter((run) => folded([run.name, run.kind, run.status, run.env, run.model].join(" ")).includes(sought));
    const digits = decimals(found.map((run) => run.mean_reward ?? run.validation?.[1]));
    const headings = ["", "run", "status", "progress", "training", "result", "model"].map((text) => element("span", text));
    return found.length ? element("div.runs", element("div.run.headings", headings), asTree(found).map((run) => runRow(run, digits))) : notice("No run matches.");
  }
  const list = new Panel("div", { asks: () => [["runs", {}]], uses: () => [address.params, pulse], follows: "steps", draw });
  const compare = part("span.last", () => {
    const names = stored?.names ?? picked();
    if (names.length > 1) return element("a.button", { href: link(names) }, `Compare ${names.length} runs`);
    return !stored && element("span.faint", "Tick runs to compare them. The first is the baseline.");
  });
  return [element("div.bar", element("h1", "Runs"), input("find", { type: "search", placeholder: "Find a run", ariaLabel: "Find a run" }), compare), list.node];
}

function runLink(name) {
  return !stored || stored.names.includes(name) ? element("a", { href: link([name]) }, name) : name;
}

function lineageOf({ lineage, model }) {
  const ancestor = ({ name }, place) => [runLink(name), known(lineage[place + 1].parent_step) && `@${lineage[place + 1].parent_step}`];
  const steps = [model, ...lineage.slice(0, -1).map(ancestor)].filter(Boolean);
  return steps.length > 0 && element("span.lineage", " · from ", steps.map((step, place) => [place > 0 && " → ", step]));
}

function runHeading(run, place, runs) {
  const name = runs[1] ? element("h2", swatch(place), runLink(run.name)) : element("h1", run.name);
  return element("div.run-heading",
    element("div.row", name, badge(run.status), element("span.last", progressOf(run))),
    element("div.faint", `${run.kind} in ${run.env}`, lineageOf(run), run.sweep && [" · a candidate of ", runLink(run.sweep)], ` · ${moment(run.created_at)}`),
    !runs[1] && STATUSES[run.status] && element("p.caveat", prose(STATUSES[run.status](run))),
    run.error && element("pre.problem", run.error));
}
