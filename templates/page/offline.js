// A report's answers, from what its file holds.

const stored = JSON.parse(document.getElementById("stored").textContent);
const PAGE = 50;

const ORDERS = {
  played: (groups) => groups,
  latest: (groups) => groups.reverse(),
  best: (groups) => groups.sort((a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE)),
  worst: (groups) => groups.sort((a, b) => (a.reward ?? Number.MAX_VALUE) - (b.reward ?? Number.MAX_VALUE)),
};

function held(part, key) {
  if (!Object.hasOwn(stored[part], key)) throw new Error(`This report has no view of ${key}.`);
  return stored[part][key];
}

function ofEach(runs, key) {
  return (runs ? runs.split(",") : stored.names).map((name) => held("each", name)[key]);
}

function mentions(messages, text) {
  return messages.some(({ blocks }) => folded(blocks.map((block) => block.text).join("")).includes(folded(text)));
}

function matches(group, member, wanted) {
  const same = (name) => (value) => String(group[name]) === String(value);
  const tests = {
    ...Object.fromEntries(["step", "split", "task", "source", "scenario"].map((name) => [name, same(name)])),
    outcome: (value) => member.outcome === value,
    mark: (value) => member.marks.includes(value),
    low: (value) => known(member.reward) && member.reward >= value,
    high: (value) => known(member.reward) && member.reward <= value,
    text: (value) => mentions([...group.prompt, ...member.messages, ...member.notes], value),
  };
  return given(wanted).every(([name, value]) => !tests[name] || tests[name](value));
}

// Unless a filter picks among its members, a group keeps the mean of them all, also of those that the file lacks.
function filtered(wanted) {
  const picks = given(wanted).some(([name]) => ["outcome", "mark", "low", "high", "text"].includes(name));
  return held("each", wanted.runs).groups.map((group) => {
    const members = group.members.map((member) => ({ ...member, matching: matches(group, member, wanted) }));
    const matching = members.filter((member) => member.matching);
    const own = matching.filter((member) => known(member.reward) && !member.marks.includes("teacher"));
    return { ...group, members, matched: matching.length, reward: picks ? mean(own.map((member) => member.reward)) : group.reward };
  });
}

const OFFLINE = {
  runs: ({ runs }) => ofEach(runs, "listed"),
  curves: ({ runs, rest }) => ofEach(runs, rest ? "rest" : "curves").flat(),
  candidates: ({ runs }) => held("each", runs).candidates,
  findings: ({ runs }) => ofEach(runs, "findings"),
  results: ({ runs }) => held("several", runs).results,
  changes: ({ runs }) => held("several", runs).changes,
  settings: ({ runs }) => held("several", runs).settings,
  excerpts: ({ runs }) => stored.each[runs]?.excerpts ?? {},
  course: ({ runs, task }) => held("each", runs).groups.filter((group) => group.task === task),
  groups({ order, page, ...wanted }) {
    const groups = (ORDERS[order] ?? ORDERS.played)(filtered(wanted).filter((group) => group.matched));
    const start = PAGE * (page ?? 0);
    return { groups: groups.slice(start, start + PAGE), more: groups.length > start + PAGE };
  },
  count(wanted) {
    const members = filtered(wanted).flatMap((group) => group.members);
    return [members.filter((member) => member.matching).length, members.length];
  },
  group({ at: [step, split, index], ...wanted }) {
    const there = (group) => (known(index) ? group.group === index : group.task === wanted.task);
    const groups = stored.each[wanted.runs] ? filtered(wanted) : [];
    return groups.find((group) => group.step === step && group.split === split && there(group)) ?? null;
  },
};

// What a report leaves out of a run, if anything.
function leftOut(name) {
  const run = stored?.each[name];
  const members = run?.groups.flatMap((group) => group.members);
  if (!run || members.length >= run.listed.episodes) return null;
  const errors = members.filter((member) => member.outcome === "error").length;
  const failures = members.filter((member) => member.marks.includes("failure")).length;
  const kinds = [[errors, run.errors, "error"], [failures, run.failures, "failure"]].filter(([, all]) => all);
  const among = kinds.map(([kept, all, noun]) => `${whole(kept)} of ${counted(all, noun)}`).join(" and ");
  const holds = `This file holds ${whole(members.length)} of ${name}'s ${counted(run.listed.episodes, "episode")}`;
  return element("p.caveat", holds, among && `, with ${among}`, prose(". `grpoctl ui` shows them all."));
}
