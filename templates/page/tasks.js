// Tasks: two results side by side, and one task over the course of training.

const CHANGES = { up: "gained", down: "lost", level: "same" };

function tasksView(runs) {
  let [pair, rows] = [null, []];
  const cleared = { task: null, page: null, members: null };
  const pageStart = () => PAGE * (Number(address.params.page) || 0);
  const listed = () => rows.slice(pageStart(), pageStart() + PAGE);
  const open = () => rows.find((row) => row.ids[1] === address.params.task) ?? listed()[0];
  const title = (place) => element("h4", pair.sides[place].label, element("div.faint.policy", pair.sides[place].policy));
  const detail = groupPanel(() => open() && pair.sides.map((side, place) => groupAt(placeOf(side), { task: open().ids[place] })), title);
  const list = new Panel("div.list", {
    asks() {
      const { run, step, split } = pair?.sides[1] ?? {};
      return pair && [["excerpts", { runs: run, step, split, tasks: listed().map((row) => row.ids[1]) }]];
    },
    uses: () => [address.params, listed()],
    follows: "status",
    draw: (excerpts) => [
      listed().map((row) => taskItem(row, excerpts, row === open())),
      !rows.length && notice("There are none."),
      pager(rows.length > pageStart() + PAGE, cleared),
    ],
  });
  const choices = new Panel("div.choices", {
    asks: () => [aboutRuns("changes")],
    uses: () => address.params,
    follows: runs.every((run) => run.steps) ? "steps" : "episodes",
    draw(pairs) {
      const { source, change, pair: place } = address.params;
      pair = pairs.find((each) => each.title === place) ?? pairs[0] ?? null;
      const all = pair?.tasks.filter((row) => !source || row.source === source) ?? [];
      const having = (name) => all.filter((row) => !name || CHANGES[tone(row.change)] === name);
      rows = having(change);
      list.sync();
      detail.sync();
      if (!pair) return notice("This needs two results on the same tasks: those of two runs, or a training run's start and a checkpoint.");
      const chip = (name) => [`${whole(having(name).length)} ${name ?? "tasks"}`, changed({ ...cleared, change: name }), change === name];
      return [
        pairs[1] && chips(pairs.map((each) => [each.title, changed({ ...cleared, pair: each.title }), each === pair])),
        chips([undefined, ...Object.values(CHANGES)].map(chip)),
        pair.tasks.length < pair.shared && element("p.caveat", `This file lists the ${whole(pair.tasks.length)} of ${whole(pair.shared)} tasks that changed most.`),
      ];
    },
  });
  return [sourceChips(runs), choices.node, browser(list.node, detail.node)];
}

function taskItem({ ids: [, task], a, b, change }, excerpts, current) {
  const digits = decimals([a, b]);
  return listItem(task, changed({ task, members: null }), current,
    element("div.row", element("span.faint", `${trimmed(a, digits)} → ${trimmed(b, digits)}`), element(`b.last.${tone(change)}`, change > 0 && "+", trimmed(change, digits))),
    element("div.excerpt", Object.hasOwn(excerpts, task) && excerpts[task]),
    element("div.task", task));
}

function taskView() {
  let groups = [];
  const sides = () => {
    const ends = groups.length > 1 ? { before: groups[0], after: groups.at(-1) } : { after: groups[0] };
    return Object.entries(ends).map(([name, group]) => [name, address.params[name] ?? placeOf(group)]);
  };
  const label = (group) => `${address.runs.length > 1 ? `${group.run} · ` : ""}${where(group)} · reward ${trimmed(group.reward)}`;
  const picker = (place) => {
    const [name, current] = sides()[place];
    const options = groups.map((group) => element("option", { value: placeOf(group), selected: placeOf(group) === current }, label(group)));
    return element("h4", keyed(name, element("select", { name, ariaLabel: name, onchange: ({ target }) => go({ [name]: target.value }) }, options)));
  };
  const detail = groupPanel(() => (groups.length ? sides().map(([, place]) => groupAt(place)) : null), picker);
  const chart = new Chart("This task's mean reward", "course");
  const course = new Panel("div", {
    asks: () => address.runs.map((runs) => ["course", { runs, ...chosen("task") }]),
    draw(...each) {
      groups = each.flat();
      detail.sync();
      if (!groups.length) return absent();
      const lines = [...Map.groupBy(groups, ({ run, split }) => `${run}:${split}`).values()].map((own) => (
        { ...own[0], x: own.map((group) => group.step), y: own.map((group) => group.reward), places: own.map(placeOf) }));
      const traces = lines.flatMap((line) => tracesOf(line).map((trace) => ({ ...trace, customdata: line.places })));
      const x = stepAxis(0, Math.max(...lines.map((line) => line.x.at(-1))));
      const open = ({ customdata }) => changed({ after: customdata });
      return [address.runs.map(leftOut), chart.draw(traces, { x, note: splitLegend(lines), open })];
    },
  });
  return [course.node, detail.node];
}
