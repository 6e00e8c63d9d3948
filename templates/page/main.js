// Showing the view that the address names, and keeping it up with the registry.

const VIEWS = { overview, episodes: episodesView, tasks: tasksView, task: taskView, settings: settingsView };
const TABS = { overview: "Overview", episodes: "Episodes", tasks: "Tasks", settings: "Settings" };
const BEAT = 1000;
const main = document.querySelector("main");
const state = document.getElementById("state");
let showing;

function isSweep(runs) {
  return runs.length === 1 && runs[0].kind === "sweep";
}

function tabs(runs) {
  const tab = ([view, text]) => {
    const order = view === "episodes" && runs.every((run) => run.steps) ? "latest" : null;
    const current = view === (address.view === "task" ? "tasks" : address.view);
    return element("a", { href: link(address.runs, view, { order }), ariaCurrent: current ? "page" : null }, text);
  };
  const shown = Object.entries(TABS).filter(([view]) => !isSweep(runs) || ["overview", "settings"].includes(view));
  return element("nav.tabs", shown.map(tab));
}

function viewOf(runs) {
  if (!Object.hasOwn(VIEWS, address.view)) return element("p.problem", `There is no view ${address.view}.`);
  const heading = new Panel("div.headings", { asks: () => [aboutRuns("runs")], uses: () => pulse, follows: "status", draw: (all) => all.map(runHeading) });
  return [heading.node, tabs(runs), VIEWS[address.view](runs)];
}

async function route() {
  readAddress();
  const wanted = link(address.runs, address.view);
  if (showing === wanted) return sync();
  showing = wanted;
  for (const panel of panels.splice(0)) panel.stop();
  main.ariaBusy = "true";
  const runs = address.runs.length ? await ask(...aboutRuns("runs")).catch((error) => error) : null;
  if (showing !== wanted) return;
  const names = address.runs.join(", ");
  if (runs instanceof Error) showing = null;
  fill(main, runs instanceof Error ? element("p.problem", runs.message) : runs ? viewOf(runs) : runsView());
  fill(document.getElementById("trail"), [element("a", { href: "#/" }, "Runs"), names && element("span", names)]);
  document.title = [names, stored ? "grpoctl report" : "grpoctl"].filter(Boolean).join(" · ");
  scrollTo(0, 0);
  sync();
  main.ariaBusy = null;
}

function sync() {
  for (const panel of panels) panel.sync();
}

async function beat() {
  const request = { cost: 0 };
  const answer = await ask("pulse", {}, request).catch((error) => error);
  const lost = answer instanceof Error;
  state.className = lost ? "lost" : "live";
  fill(state, lost ? (answer instanceof TypeError ? "not connected" : answer.message) : "live");
  if (!lost) pulse = answer;
  if (!address) route();
  else if (!lost) sync();
  await new Promise((resolve) => setTimeout(resolve, Math.max(BEAT, 100 * request.cost)));
  while (document.hidden) await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  beat();
}

// j and k open the next and the previous item of a list.
function onKey({ key, target, ctrlKey, metaKey, altKey }) {
  if (ctrlKey || metaKey || altKey || target.matches("input:not([type=checkbox]), select")) return;
  const current = document.querySelector(".list [aria-current]");
  const next = { j: current?.nextElementSibling, k: current?.previousElementSibling }[key];
  if (next?.matches("a")) next.click();
}

addEventListener("hashchange", route);
addEventListener("keydown", onKey);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  showing = null;
  route();
});
if (stored) {
  if (!location.hash) history.replaceState(null, "", link(stored.names));
  fill(state, `report of ${moment(stored.made_at)}`);
  route();
} else {
  beat();
}
