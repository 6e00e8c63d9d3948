// Numbers, with the digits that it takes to tell them apart.

const known = (value) => value !== null && value !== undefined;

// The fewest decimals at which values that differ, and 0, look different.
function decimals(values, fewest = 3) {
  const distinct = [...new Set([0, ...values.filter(known)].map((value) => Number(value.toFixed(10))))];
  let digits = fewest;
  while (digits < 10 && new Set(distinct.map((value) => Number(value.toFixed(digits)))).size < distinct.length) digits++;
  return digits;
}

function fixed(value, digits = decimals([value])) {
  return known(value) ? Number(value.toFixed(digits)).toFixed(digits).replace("-", "−") : "–";
}

function trimmed(value, digits = decimals([value])) {
  return fixed(value, digits).replace(/\.?0+$/, "");
}

function signed(value, digits) {
  return (value > 0 ? "+" : "") + fixed(value, digits);
}

// `others` are the rates beside it. Only 1 looks like 100%.
function percent(value, others = []) {
  const digits = decimals([1, value, ...others].filter(known).map((rate) => 100 * rate), 1);
  return known(value) ? `${trimmed(100 * value, digits)}%` : "–";
}

function whole(value) {
  return value.toLocaleString("en");
}

function counted(value, noun) {
  return `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;
}

function mean(values) {
  return values.length ? values.reduce((sum, value) => sum + value) / values.length : null;
}

function range(low, high, format) {
  return known(low) && [" ", element("span.range", `[${format(low)}, ${format(high)}]`)];
}

function tone(value) {
  return value > 0 ? "up" : value < 0 ? "down" : "level";
}
