// The address holds all that a view shows, as in #/runs/a,b/episodes?step=3.

let address;

function readAddress() {
  const { pathname, searchParams } = new URL(`page://here/${location.hash.replace(/^#\/?/, "")}`);
  const [, , runs = "", view = "overview"] = pathname.split("/");
  const names = runs.replaceAll(/%2C/gi, ",").split(",").filter(Boolean);
  address = { runs: [...new Set(names)], view, params: Object.fromEntries(searchParams) };
}

function given(params) {
  return Object.entries(params).filter(([, value]) => known(value) && value !== "");
}

function link(runs, view = "overview", params = {}) {
  const query = new URLSearchParams(given(params)).toString();
  const path = runs.length ? `#/runs/${runs.join(",")}${view === "overview" ? "" : `/${view}`}` : "#/";
  return query ? `${path}?${query}` : path;
}

function changed(params) {
  return link(address.runs, address.view, { ...address.params, ...params });
}

// With `replace`, as while typing, the back button passes over the change.
function go(params, replace = false) {
  location[replace ? "replace" : "assign"](changed(params));
}

function chosen(...names) {
  return Object.fromEntries(names.map((name) => [name, address.params[name]]));
}

// A group's place as one word, and as a question.
function placeOf({ run, step, split, group }) {
  return [run, step, split, group].join(":");
}

function groupAt(place, params = {}) {
  const [run, step, split, group] = place.split(":");
  const at = [Number(step), split, group ? Number(group) : null];
  return ["group", { runs: run, at, ...chosen("tokens"), ...params }];
}
