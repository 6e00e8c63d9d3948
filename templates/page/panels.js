// A panel asks questions and draws their answers, again when the address changes or a run moves on.

// After an answer that took the server 1 ms, a panel waits this many. So an open page costs little at any size.
const PATIENCE = 250;
const MOVES = { status: ["status"], steps: ["status", "step", "metrics"], episodes: ["status", "step", "metrics", "episodes"] };

let pulse = {};
let panels = [];

// `request` has the `signal` that calls it off, and adds up the server's `cost`.
async function ask(question, params, request = { cost: 0 }) {
  if (stored) return OFFLINE[question](params);
  const query = given(params).map(([name, value]) => [name, typeof value === "object" ? JSON.stringify(value) : value]);
  const response = await fetch(`api/${question}?${new URLSearchParams(query)}`, { signal: request.signal });
  if (!response.ok) throw new Error(await response.text());
  request.cost += Number(response.headers.get("server-timing").split("=")[1]);
  return response.json();
}

// The list of runs follows them all, and so does a sweep, whose candidates come one by one.
function stamp(follows) {
  const own = address.runs.length && !address.runs.some((name) => pulse[name]?.kind === "sweep");
  const names = own ? address.runs : Object.keys(pulse);
  return JSON.stringify(names.map((name) => [name, ...MOVES[follows].map((key) => pulse[name]?.[key])]));
}

// `asks` gives [question, params] pairs, or null while there is nothing to ask, and `draw` gets their answers.
// `uses` gives whatever else `draw` depends on. `follows` names the moves of the runs that may change an answer.
class Panel {
  constructor(spec, { asks, draw, uses = () => null, follows = "episodes", patience = PATIENCE }) {
    Object.assign(this, { node: element(spec), asks, draw, uses, follows, patience });
    panels.push(this);
  }

  sync() {
    const asks = this.asks();
    const key = JSON.stringify([asks, stamp("status")]);
    const due = !this.request && this.stamp !== stamp(this.follows) && performance.now() >= this.restsUntil;
    if (key !== this.key || due) this.load(asks, key);
    else if (!this.request) this.show();
  }

  async load(asks, key) {
    const fresh = key !== this.key;
    this.stop();
    const controller = new AbortController();
    const request = (this.request = { controller, signal: controller.signal, cost: 0 });
    Object.assign(this, { key, stamp: stamp(this.follows) });
    if (fresh) this.node.ariaBusy = "true";
    const answers = asks && (await this.answer(asks, request, fresh).catch((error) => error));
    if (request.signal.aborted) return;
    const failed = answers instanceof Error;
    Object.assign(this, { answers, request: null, restsUntil: performance.now() + this.patience * request.cost });
    this.text = failed ? answers.message : JSON.stringify(answers);
    if (answers instanceof TypeError) this.key = null; // The server was not reached, so the next pulse asks again.
    this.node.ariaBusy = null;
    this.show();
  }

  answer(asks, request) {
    return Promise.all(asks.map(([question, params]) => ask(question, params, request)));
  }

  show() {
    const uses = JSON.stringify([this.key, this.uses()]);
    if (this.shown?.text === this.text && this.shown?.uses === uses) return;
    this.shown = { text: this.text, uses };
    const { answers, node } = this;
    const focused = node.contains(document.activeElement) && document.activeElement.dataset.key;
    fill(node, answers instanceof Error ? element("p.problem", answers.message) : answers && this.draw(...answers));
    if (focused) node.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
    node.dispatchEvent(new Event("drawn"));
  }

  stop() {
    this.request?.controller.abort();
  }
}

// A part that depends only on the address.
function part(spec, draw, uses = () => address.params) {
  return new Panel(spec, { asks: () => [], draw, uses, follows: "status" }).node;
}

// Name an element, so that it keeps the focus when its panel is drawn again.
function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

function aboutRuns(question, params = {}) {
  return [question, { runs: address.runs.join(","), ...params }];
}
