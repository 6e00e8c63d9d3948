// Finding episodes: the filters, the groups that match, and the open one.

const FILTERS = ["step", "split", "task", "source", "scenario", "outcome", "mark", "low", "high", "text"];
const OUTCOMES = ["finished", "error", "max_tokens", "max_turns", "timeout"];
const MARKS = {
  success: "a success", failure: "a failure", signal: "signal", unscored: "no score", cut: "a cut-off",
  patch: "a patch", tampering: "tampering", teacher: "a teacher",
};
const ORDER_NAMES = { "": "as played", latest: "latest first", best: "best first", worst: "worst first" };
const FROM_THE_TOP = { page: null, open: null, sample: null, members: null };
const TYPING_PAUSE = 300;

// A field that shows, and changes, one parameter of the address.
function bound(node, name) {
  let timer;
  const value = () => (name === "text" ? node.value : node.value.trim());
  const send = (replace) => node.isConnected && value() !== (address.params[name] ?? "") && go({ [name]: value(), ...FROM_THE_TOP }, replace);
  node.oninput = () => {
    clearTimeout(timer);
    timer = node.tagName === "SELECT" ? send(false) : setTimeout(send, TYPING_PAUSE, Boolean(address.params[name]));
  };
  part("span", () => value() !== (address.params[name] ?? "") && void (node.value = address.params[name] ?? ""), () => chosen(name));
  return Object.assign(node, { name });
}

function input(name, properties) {
  return bound(element("input", { autocomplete: "off", spellcheck: false, ...properties }), name);
}

// `choices` are texts by value, or values that are their own text.
function select(name, choices) {
  const entries = Array.isArray(choices) ? choices.map((value) => [value, value]) : Object.entries(choices);
  const options = entries[0][0] === "" ? entries : [["", "any"], ...entries];
  return bound(element("select", options.map(([value, text]) => element("option", { value }, text))), name);
}

function filterFields(runs) {
  const field = (text, control, kind = "") => element(`label.${kind}`, element("span", text), control);
  const sources = [...new Set(runs.flatMap((run) => run.sources))];
  const limit = (name, placeholder) => input(name, { type: "number", step: "any", placeholder, ariaLabel: `Reward ${placeholder}` });
  return element("form.filters", { onsubmit: (event) => event.preventDefault() },
    field("Search", input("text", { type: "search", placeholder: "messages, errors, notes" }), "grow"),
    field("Step", input("step", { type: "number", min: 0, placeholder: "any" })),
    field("Split", select("split", Object.keys(SPLITS))),
    sources.length > 0 && field("Source", select("source", sources)),
    field("Outcome", select("outcome", OUTCOMES)),
    field("With", select("mark", MARKS)),
    field("Reward", element("span.pair", limit("low", "from"), limit("high", "to"))),
    field("Task", input("task", { placeholder: "exact id" }), "task"),
    field("Order", select("order", ORDER_NAMES)));
}

function dot({ reward, outcome, marks, matching }, average) {
  const kind = outcome === "error" ? "error" : marks.includes("success") ? "success" : reward > average + 1e-9 ? "above" : "";
  return element(`i.dot.${kind}.${matching ? "" : "other"}`, { title: known(reward) ? `reward ${trimmed(reward)}` : outcome });
}

function listItem(key, href, current, ...content) {
  return keyed(key, element("a.item", { href, ariaCurrent: current || null }, ...content));
}

function groupItem(group, digits, current) {
  const average = mean(group.members.map((member) => member.reward).filter(known));
  return listItem(placeOf(group), changed({ open: placeOf(group), sample: null, members: null }), current,
    element("div.row", element("span.faint", where(group)), element("span.dots", group.members.map((member) => dot(member, average))), element("b.last", trimmed(group.reward, digits))),
    element("div.excerpt", marked(group.excerpt, address.params.text)),
    element("div.task", group.task));
}

function pager(more, cleared) {
  const page = Number(address.params.page) || 0;
  const to = (text, next) => element("a", { href: changed({ ...cleared, page: next || null }) }, text);
  return (page > 0 || more) && element("nav.pager", page > 0 && to("← Previous", page - 1), element("span.faint", `page ${page + 1}`), more && to("Next →", page + 1));
}

// A list beside what it opens. It keeps the open item in sight.
function browser(list, detail) {
  let inSight;
  list.addEventListener("drawn", () => {
    const item = list.querySelector("[aria-current]");
    if (!item || inSight === item.dataset.key) return;
    inSight = item.dataset.key;
    list.scrollTop = Math.min(item.offsetTop, Math.max(list.scrollTop, item.offsetTop + item.offsetHeight - list.clientHeight));
  });
  return element("div.browser", list, detail);
}

function episodesView(runs) {
  const run = () => (address.runs.includes(address.params.run) ? address.params.run : address.runs.at(-1));
  const wanted = () => ({ runs: run(), ...chosen(...FILTERS) });
  const listing = () => ({ ...wanted(), ...chosen("order", "page") });
  // The first group stays open while newer ones arrive above it.
  let first = {};
  const open = () => address.params.open ?? (first.of === JSON.stringify(listing()) ? first.place : null);
  const detail = groupPanel(() => open() && [groupAt(open(), chosen(...FILTERS))]);
  const list = new Panel("div.list", {
    asks: () => [["groups", listing()]],
    uses: () => address.params,
    draw({ groups, more }) {
      if (!open()) first = { of: JSON.stringify(listing()), place: groups[0] && placeOf(groups[0]) };
      detail.sync();
      const digits = decimals(groups.map((group) => group.reward));
      const items = groups.map((group) => groupItem(group, digits, placeOf(group) === open()));
      return [items.length ? items : notice("No episode matches."), pager(more, FROM_THE_TOP)];
    },
  });
  const count = new Panel("div.count", {
    asks: () => [["count", wanted()]],
    draw: ([matching, all]) => [
      element("p.row",
        element("span", { id: "count" }, `${whole(matching)} of ${counted(all, "episode")}`, leftOut(run()) && " in this file"),
        address.params.scenario && badge("scenario", `scenario: ${address.params.scenario}`),
        given(chosen(...FILTERS)).length > 0 && element("a", { href: link(address.runs, "episodes", chosen("run")) }, "Clear")),
      leftOut(run()),
      runs.some((each) => each.name === run() && each.shuffled) && element("p.caveat", `${run()} is a control: its updates dealt each group's advantages out at random.`),
    ],
  });
  const choice = runs.length > 1 && part("div", () => chips(address.runs.map((name) => [name, changed({ run: name, ...FROM_THE_TOP }), name === run()])));
  return [choice, filterFields(runs), count.node, browser(list.node, detail.node)];
}
