// A sweep: its candidates, and their curves overlaid.

function candidatesTable({ metric, rows }, best) {
  const digits = decimals(rows.map((row) => row.score));
  const keys = Object.keys(rows[0].tried);
  const standing = ({ run, difference }) => {
    if (run === best) return badge("better", "best");
    return difference && [change(difference, digits), " ", badge(difference.verdict, difference.verdict.replace("unclear", "within noise"))];
  };
  const cells = (row) => [
    [swatch(row.number - 1), row.run ? runLink(row.run) : `number ${row.number}`],
    known(row.score) && [element("b", fixed(row.score, digits)), element("span.range", ` at step ${whole(row.step)}`)],
    badge(row.status),
    ...keys.map((key) => element("code", typeof row.tried[key] === "string" ? row.tried[key] : JSON.stringify(row.tried[key]))),
    ...(best ? [standing(row)] : []),
  ];
  const headings = ["candidate", `val ${metric}`, "status", ...keys, ...(best ? ["minus the best at that step [95%]"] : [])];
  return table("candidates", headings, rows.map(cells));
}

function sweepView() {
  const candidates = new Panel("div", {
    asks: () => [aboutRuns("candidates"), aboutRuns("runs")],
    follows: "steps",
    draw: (answer, [sweep]) => candidatesTable(answer, sweep.best),
  });
  return [candidates.node, curvesSection()];
}
