// The transcript browser. Whatever a model wrote goes into the page through `element`, as a text node.
"use strict";

const groups = JSON.parse(document.getElementById("data").textContent);
const filters = document.getElementById("filters");
const list = document.getElementById("groups");
const view = document.getElementById("group");
let showTokens = false;

const CONTROL = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const CUT_OFF = ["max_tokens", "max_turns", "timeout"];
const LONG = 1200;
const unscored = (member) => member.graded && member.reward === null && member.outcome !== "error";
const KINDS = {
  "a success": (member) => member.success === true,
  "no success": (member) => member.success === false,
  "signal": (member) => Boolean(member.advantage),
  "an error": (member) => member.outcome === "error",
  "no score": unscored,
  "a cut-off": (member) => CUT_OFF.includes(member.outcome),
  "a patch": (member) => blocksOf([...member.messages, ...member.notes]).some((block) => block.kind !== "text"),
  "tampering": (member) => member.flagged,
  "a teacher": (member) => member.teacher,
};
const ORDERS = {
  "as played": () => 0,
  "best first": (a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE),
  "worst first": (a, b) => (a.reward ?? Number.MAX_VALUE) - (b.reward ?? Number.MAX_VALUE),
};

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean).map((child) => (child instanceof Node ? child : printable(child))));
  return node;
}

function printable(text) {
  return String(text).replace(CONTROL, (letter) => {
    const code = letter.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

function number(value) {
  return value === null ? "none" : String(Number(value.toPrecision(3)));
}

function blocksOf(messages) {
  return messages.flatMap((message) => message.blocks);
}

function textOf(messages) {
  return blocksOf(messages).map((block) => block.text).join("");
}

function diffLine(line) {
  const kinds = [[/^(diff |index |--- |\+\+\+ )/, "file"], [/^@@/, "hunk"], [/^\+/, "added"], [/^-/, "removed"]];
  return element("span", kinds.find(([pattern]) => pattern.test(line))?.[1] ?? "", line);
}

function block({ kind, text }) {
  if (kind === "text") return element("pre", "", text);
  return element("pre", "diff", ...text.replace(/\n$/, "").split("\n").map(diffLine));
}

function message({ role, blocks }, kind = role === "assistant" ? role : "") {
  return element("div", `message ${kind}`, element("div", "role", role), ...blocks.map(block));
}

function tokens(member) {
  const span = ({ text, trained }) => element(trained ? "mark" : "span", trained && member.trained ? "trained" : "", text);
  const meaning = member.trained ? "marked: trained on" : "marked: sampled, but not trained on";
  return element("div", "tokens", element("div", "role", meaning), element("pre", "", ...member.tokens.map(span)));
}

function badges(member) {
  const named = [
    member.teacher && ["teacher", "teacher"],
    member.success && ["success", "success"],
    member.flagged && ["tampering", "tampering"],
    member.outcome !== "finished" && [member.outcome === "error" ? "error" : "cut", member.outcome],
    unscored(member) && ["cut", "unscored"],
    !member.graded && ["", "not graded yet"],
  ];
  return named.filter(Boolean).map(([kind, text]) => element("span", `badge ${kind}`, text));
}

function advantage(value) {
  const tone = value > 0 ? "up" : value < 0 ? "down" : "";
  return value !== null && element("span", `advantage last ${tone}`, `advantage ${value > 0 ? "+" : ""}${value.toFixed(2)}`);
}

function memberCard(member, matching) {
  const about = `sample ${member.sample}` + (member.reply_tokens ? `, ${member.reply_tokens} tokens` : "");
  const header = element(
    "header",
    "",
    element("div", "row", element("strong", "reward", `reward ${number(member.reward)}`), advantage(member.advantage)),
    element("div", "row", element("span", "faint", about), ...badges(member)),
    element("div", "row", ...member.parts.map(([name, value]) => element("span", "part", `${name} ${number(value)}`))),
  );
  const body = showTokens && member.tokens ? [tokens(member)] : member.messages.map((each) => message(each));
  const notes = member.notes.map((note) => message(note, "note"));
  return element("article", matching ? "member matching" : "member", header, ...body, ...notes);
}

function place(group) {
  return `${group.run} · ${group.split} · step ${group.step}`;
}

function tokenSwitch(group) {
  const box = Object.assign(element("input", ""), { type: "checkbox", id: "tokens", checked: showTokens });
  box.onchange = () => {
    showTokens = box.checked;
    showGroup(group);
    document.getElementById("tokens").focus();
  };
  return group.members.some((member) => member.tokens) && element("label", "last", box, " Show tokens");
}

function showGroup(group) {
  const matching = matchingMembers(group);
  const some = matching.length < group.members.length;
  const members = [...group.members].sort(ORDERS["best first"]);
  const long = members.some((member) => textOf(member.messages).length > LONG);
  const size = group.size > members.length && `the best and worst ${members.length} of ${group.size} members`;
  const about = [place(group), group.scenario, size].filter(Boolean).join(" · ");
  const prompt = element("details", "prompt", element("summary", "", "Prompt"), ...group.prompt.map((m) => message(m)));
  prompt.open = true;
  view.replaceChildren(
    element("div", "row", element("h3", "", group.task), element("span", "faint", about), tokenSwitch(group)),
    group.prompt.length ? prompt : "",
    element("div", long ? "members long" : "members", ...members.map((m) => memberCard(m, some && matching.includes(m)))),
  );
}

function groupButton(group) {
  const reward = element("b", "last", number(group.reward));
  const button = element("button", "", element("div", "row faint", place(group), reward), element("div", "task", group.task));
  button.onclick = () => {
    list.querySelector("[aria-current]")?.removeAttribute("aria-current");
    button.setAttribute("aria-current", "true");
    showGroup(group);
  };
  return button;
}

function matchingMembers(group) {
  const wanted = filters.elements.search.value.trim().toLowerCase();
  const holds = (text) => printable(text).toLowerCase().includes(wanted);
  const whole = !wanted || [group.task, group.scenario ?? "", textOf(group.prompt)].some(holds);
  return group.members
    .filter(KINDS[filters.elements.kind.value] ?? Boolean)
    .filter((member) => whole || holds(textOf([...member.messages, ...member.notes])));
}

function showList() {
  const chosen = filters.elements;
  const found = groups
    .filter((group) => ["run", "split", "step"].every((key) => ["", String(group[key])].includes(chosen[key].value)))
    .filter((group) => matchingMembers(group).length)
    .sort(ORDERS[chosen.order.value]);
  document.getElementById("count").textContent = `${found.length} of ${groups.length} groups`;
  list.replaceChildren(...found.map(groupButton));
  view.replaceChildren();
  const first = list.children[Math.max(0, found.findIndex(opensWell))];
  first?.click();
  list.scrollTop = first?.offsetTop ?? 0;
}

// With nothing chosen yet, a group whose members differ shows best what the browser is for.
function opensWell(group) {
  const untouched = [...filters.elements].every((field) => !field.value || field.value === "as played");
  return untouched && group.members.some(KINDS.signal);
}

function offer(name, values) {
  filters.elements[name].append(...values.map((value) => new Option(value === "" ? "any" : value, value)));
}

function clear() {
  for (const field of filters.elements) field.value = field.name === "order" ? "as played" : "";
}

const distinct = (key) => [...new Set(groups.map((group) => group[key]))];
offer("run", ["", ...distinct("run")]);
offer("split", ["", ...distinct("split")]);
offer("step", ["", ...distinct("step").sort((a, b) => a - b)]);
offer("kind", ["", ...Object.keys(KINDS).filter((kind) => groups.some((group) => group.members.some(KINDS[kind])))]);
offer("order", Object.keys(ORDERS));
filters.oninput = showList;
filters.onsubmit = (event) => event.preventDefault();
filters.onreset = (event) => {
  event.preventDefault();
  clear();
  showList();
};
for (const link of document.querySelectorAll("[data-task]")) {
  link.onclick = () => {
    clear();
    filters.elements.search.value = link.dataset.task;
    showList();
    document.getElementById("transcripts").scrollIntoView();
  };
}
showList();
