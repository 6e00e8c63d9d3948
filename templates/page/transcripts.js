// A group's transcripts.

const IMAGE_PLACE = "\ufffc";
const LONG = 1200;
const FIRST_MEMBERS = 32;
const DIFF_LINES = [[/^(diff |index |--- |\+\+\+ )/, "file"], [/^@@/, "hunk"], [/^\+/, "added"], [/^-/, "removed"]];
const PUSHES = { up: "pushed up", down: "pushed down", level: "no advantage", idle: "sampled, but not trained on" };

function image(name) {
  const src = stored ? stored.images[name] : `images/${name}`;
  const missing = element("span.gap", stored ? "[an image that this file does not hold]" : "[an image that has gone from the home]");
  const node = src && element("img", { src, alt: "an image", onerror: () => node.replaceWith(missing), onclick: () => node.classList.toggle("full") });
  return node ?? missing;
}

// `images` are those that are still to take their places in the text.
function block({ kind, text }, images) {
  const sought = address.params.text;
  const piece = (each) => (each === IMAGE_PLACE && images.length ? image(images.shift()) : marked(each, sought));
  if (kind === "text") return element("pre", text.split(new RegExp(`(${IMAGE_PLACE})`)).map(piece));
  if (kind === "gap") return element("div.gap", text);
  const line = (each) => element(`span.${DIFF_LINES.find(([pattern]) => pattern.test(each))?.[1] ?? ""}`, marked(each, sought));
  return element("pre.diff", text.replace(/\n$/, "").split("\n").map(line));
}

// Where a cut took the place of an image away, all of them come first.
function message({ role, blocks, images = [] }, kind = role === "assistant" ? role : "") {
  const places = blocks.filter((each) => each.kind === "text").flatMap(({ text }) => text.split(IMAGE_PLACE).slice(1));
  const [first, placed] = places.length === images.length ? [[], [...images]] : [images, []];
  return element(`div.message.${kind}`, element("div.role", role), first.map(image), blocks.map((each) => block(each, placed)));
}

function tokens(member) {
  const push = member.trained ? tone(member.advantage) : "idle";
  const span = ({ text, sampled }) => element(sampled ? `span.sampled.${push}` : "span", marked(text, address.params.text));
  return element("div.tokens", element("div.role", `marked: ${PUSHES[push]}`), element("pre", member.tokens.map(span)));
}

function badges({ marks, outcome, graded }) {
  return [
    ["teacher", "success", "tampering", "unscored"].filter((mark) => marks.includes(mark)).map((mark) => badge(mark)),
    outcome !== "finished" && badge(outcome === "error" ? "error" : "cut", outcome),
    !graded && outcome !== "error" && badge("waiting", "not graded yet"),
  ];
}

function memberCard(group, member, digits) {
  const { advantage, sample, reply_tokens } = member;
  const alone = link([group.run], "episodes", { open: placeOf(group), step: group.step, split: group.split, sample, ...chosen("tokens", "text") });
  const header = element("header",
    element("div.row",
      element("strong.reward", known(member.reward) ? `reward ${trimmed(member.reward, digits)}` : "no reward"),
      badges(member),
      known(advantage) && element(`span.advantage.last.${tone(advantage)}`, `advantage ${signed(advantage, decimals([advantage], 2))}`)),
    element("div.row.faint",
      element("a", { href: alone, title: "Open this episode alone" }, `sample ${sample}`),
      reply_tokens > 0 && element("span", counted(reply_tokens, "token")),
      member.parts.map(([name, value]) => element("span.part", `${name} `, element("b", trimmed(value))))));
  const body = address.params.tokens && member.tokens ? tokens(member) : member.messages.map((each) => message(each));
  const missing = address.params.tokens && !member.tokens && reply_tokens > 0 && element("p.faint", "Its tokens are not to be had here.");
  return element(`article.member.${member.matching ? "" : "other"}`, header, element("div.body", missing, body, member.notes.map((note) => message(note, "note"))));
}

// Those that match come first, and the best of them first.
function memberCards(group) {
  const { sample, members: all } = address.params;
  const ranked = ORDERS.best(group.members.filter((member) => !sample || String(member.sample) === sample));
  const members = ranked.sort((a, b) => b.matching - a.matching).slice(0, all ? Infinity : FIRST_MEMBERS);
  const length = (member) => member.messages.flatMap(({ blocks }) => blocks).reduce((sum, { text }) => sum + text.length, 0);
  const layout = members.length === 1 ? "alone" : members.some((member) => length(member) > LONG) ? "long" : "";
  const digits = decimals(members.map((member) => member.reward));
  const more = element("a", { href: changed({ sample: null, members: "all" }) }, `All ${whole(group.members.length)} members`);
  return [
    element(`div.members.${layout}`, members.map((member) => memberCard(group, member, digits))),
    members.length < group.members.length && element("p", more),
    group.members.length < group.size && element("p.faint", `This file holds ${group.members.length} of the group's ${whole(group.size)} members.`),
  ];
}

function where({ step, split }) {
  return `step ${step} · ${split}`;
}

function promptOf({ prompt }) {
  return prompt.length > 0 && element("details.prompt", { open: true }, element("summary", "Prompt"), element("div.body", prompt.map((each) => message(each))));
}

function groupHeading(groups, about) {
  const [{ task, scenario }] = groups;
  const members = groups.flatMap((group) => group.members);
  const onchange = ({ target }) => go({ tokens: target.checked ? 1 : null }, true);
  const box = keyed("tokens", element("input", { type: "checkbox", name: "tokens", checked: Boolean(address.params.tokens), onchange }));
  return element("div.row.heading",
    element("h3", task),
    element("span.faint", [about, scenario].filter(Boolean).join(" · ")),
    address.view !== "task" && element("a.course", { href: link(address.runs, "task", { task }) }, "Over training"),
    members.some((member) => (stored ? member.tokens : member.reply_tokens)) && element("label.last", box, " Show tokens"));
}

function absent() {
  return notice(stored ? prose("This file does not hold these episodes. `grpoctl ui` shows them all.") : "There are no such episodes.");
}

// Draws the groups that `asks` names: one alone, or two side by side under their `titles`.
function groupPanel(asks, titles = null) {
  function draw(...groups) {
    const found = groups.filter(Boolean);
    if (!found.length) return absent();
    if (!titles) return [groupHeading(found, where(found[0])), promptOf(found[0]), memberCards(found[0])];
    const shared = new Set(found.map((group) => JSON.stringify(group.prompt))).size === 1;
    const column = (group, place) => element("div.column", titles(place), group ? [!shared && promptOf(group), memberCards(group)] : absent());
    return [groupHeading(found), shared && promptOf(found[0]), element("div.columns", groups.map(column))];
  }
  const panel = new Panel("div.group", { asks, draw, uses: () => address.params });
  panel.node.addEventListener("drawn", () => panel.node.querySelectorAll(".body").forEach(scrollToMatch));
  return panel;
}

function scrollToMatch(body) {
  body.scrollTop = (body.querySelector("mark")?.offsetTop ?? 0) - body.clientHeight / 3;
}
