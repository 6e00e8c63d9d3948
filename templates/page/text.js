// Making elements. Whatever a model wrote enters the page here, as a text node.

const CONTROL = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

// `spec` is a tag with classes, as in "div.row.faint". A plain object among `content` sets properties.
function element(spec, ...content) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  Object.assign(node, ...content.filter(isProperties));
  return fill(node, content.filter((each) => !isProperties(each)));
}

function isProperties(value) {
  return value?.constructor === Object;
}

function fill(node, content) {
  const children = document.createDocumentFragment();
  for (const child of [content].flat(Infinity)) {
    if (child || child === 0) children.append(child instanceof Node ? child : printable(child));
  }
  node.replaceChildren(children);
  return node;
}

function printable(text) {
  return String(text).replace(CONTROL, (letter) => {
    const code = letter.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

// Our own sentences, in which backticks mark code.
function prose(text) {
  return text.split("`").map((piece, place) => (place % 2 ? element("code", piece) : piece));
}

// Case folding, as the registry's search does it. It can lengthen a text: ß becomes ss.
function folded(text) {
  return text.toUpperCase().toLowerCase().replaceAll("ς", "σ");
}

function marked(text, sought) {
  const wanted = folded(sought ?? "");
  const whole = wanted && folded(text);
  if (!wanted || !whole.includes(wanted)) return text;
  const origin = [];
  let at = 0;
  for (const letter of text) {
    origin.push(...Array(folded(letter).length).fill(at));
    at += letter.length;
  }
  const pieces = [];
  let done = 0;
  for (let found = whole.indexOf(wanted); found >= 0; found = whole.indexOf(wanted, found + wanted.length)) {
    const [start, end] = [origin[found], origin[found + wanted.length] ?? text.length];
    pieces.push(text.slice(done, start), element("mark", text.slice(start, end)));
    done = end;
  }
  return [...pieces, text.slice(done)];
}

function badge(kind, text = kind) {
  return element(`span.badge.${kind.replaceAll(" ", "-")}`, text);
}

function notice(...content) {
  return element("p.notice", ...content);
}

function table(kind, headings, rows) {
  const row = ([first, ...rest]) => element("tr", element("th", first), rest.map((cell) => element("td", cell)));
  const head = element("thead", element("tr", headings.map((heading) => element("th", heading))));
  return element("div.scroll", element(`table.${kind}`, head, element("tbody", rows.map(row))));
}

// Links of which one is current, from [text, href, current].
function chips(choices) {
  return element("nav.chips", choices.map(([text, href, current]) => element("a", { href, ariaCurrent: current || null }, text)));
}
