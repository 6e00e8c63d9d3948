// Charts, by Plotly. It reads tags in its labels, so it gets only numbers and the names of runs, splits and sources.

const PALETTE = 8;
let loading;

// It is large, so a report too runs its copy only for the first chart.
function plotly() {
  if (stored && !window.Plotly) document.head.append(Object.assign(element("script"), { text: document.getElementById("library").text }));
  return (loading ??= stored ? Promise.resolve(Plotly) : new Promise((resolve, reject) => {
    const onerror = () => reject(new Error("The chart library did not load."), (loading = null));
    document.head.append(element("script", { src: "plotly.js", onload: () => resolve(Plotly), onerror }));
  }));
}

function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function colour(place) {
  return themed(`series-${place % PALETTE}`);
}

function swatch(place) {
  return element("i.key.bar", { style: `color: ${colour(place)}` });
}

function axis(more) {
  const lines = { gridcolor: themed("grid"), linecolor: themed("line"), zeroline: false };
  return { ...lines, automargin: true, fixedrange: true, exponentformat: "e", nticks: 7, ticklabelstandoff: 4, ...more };
}

// `onZoom` gets the steps that a drag covers.
class Chart {
  constructor(title, kind, onZoom = null) {
    this.plot = element("div.plot", { role: "img", ariaLabel: printable(title) });
    this.caption = element("figcaption");
    this.node = element(`figure.chart.${kind}`, this.caption, this.plot);
    Object.assign(this, { title, onZoom });
    new ResizeObserver(() => this.paint()).observe(this.plot);
  }

  // `open` turns the point nearest to a click into an address.
  draw(traces, { x = {}, y = {}, note, open }) {
    fill(this.caption, [element("span", this.title), element("span.faint", note)]);
    Object.assign(this, { traces, x, y, open });
    this.paint();
    return this.node;
  }

  async paint() {
    if (!this.traces) return;
    this.caption.ariaBusy = "true";
    const library = await plotly();
    await new Promise((resolve) => setTimeout(resolve)); // One chart at a time, so that the page keeps answering.
    const { plot, traces } = this;
    this.caption.ariaBusy = null;
    const painted = JSON.stringify([plot.clientWidth, traces, this.x]);
    if (!plot.clientWidth || painted === this.painted) return;
    this.painted = painted;
    const drags = Boolean(this.onZoom) && matchMedia("(pointer: fine)").matches; // A finger's drag scrolls.
    const first = !plot.on;
    await library.react(plot, traces, {
      width: plot.clientWidth,
      height: plot.clientHeight,
      margin: { l: 36, r: 10, t: 6, b: 24 },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { color: themed("faint"), family: getComputedStyle(plot).fontFamily, size: 11 },
      hoverlabel: { bgcolor: themed("card"), font: { color: themed("ink") } },
      hovermode: "closest",
      hoverdistance: -1,
      dragmode: drags && "zoom",
      showlegend: false,
      xaxis: axis({ showgrid: false, showline: true, fixedrange: !drags, ...this.x }),
      yaxis: axis(this.y),
    }, { displayModeBar: false, doubleClick: false, showTips: false });
    if (!first) return;
    plot.on("plotly_click", ({ points: [point] }) => location.assign(this.open(point)));
    plot.on("plotly_relayout", (zoom) => "xaxis.range[0]" in zoom && this.onZoom(zoom["xaxis.range[0]"], zoom["xaxis.range[1]"]));
  }
}

// An axis of whole steps, the same on every chart.
function stepAxis(first, last) {
  const margin = Math.max(0.3, (last - first) / 50);
  return { range: [first - margin, last + margin], tickformat: ",d", ...(last - first < 8 && { dtick: 1 }) };
}

// Plotly gives a constant a margin of 1, in which a learning rate looks like 0.
function valueAxis(values) {
  const [value, ...others] = new Set(values.filter(known));
  return value && !others.length ? { range: [0, 1.25 * value].sort((a, b) => a - b) } : {};
}

function legend(entries) {
  const entry = ([text, shade, shape = "train"]) => element("span", element(`i.key.${shape}`, { style: `color: ${shade}` }), text);
  return element("div.legend", entries.map(entry));
}
