// The runs' settings: those that differ, and the rest.

function settingsView() {
  function draw({ columns, rows }) {
    const differs = ([, first, ...others]) => others.some((value) => value !== first);
    const [different, same] = [rows.filter(differs), rows.filter((row) => !differs(row))];
    const cell = (value, first) => (value === first ? value || element("span.faint", "unset") : element("span.differs", value || "unset"));
    const cells = ([key, ...values]) => [key, ...values.map((value) => cell(value, values[0]))];
    return [
      element("h2", `${counted(different.length, "setting")} ${different.length === 1 ? "differs" : "differ"}`),
      different.length > 0 && table("settings.different", ["setting", ...columns], different.map(cells)),
      element("details",
        element("summary", `${counted(same.length, "setting")} ${same.length === 1 ? "is" : "are"} the same`),
        table("settings.same", ["setting", "value"], same.map((row) => cells(row.slice(0, 2))))),
    ];
  }
  return new Panel("section", { asks: () => [aboutRuns("settings")], follows: "status", draw }).node;
}
