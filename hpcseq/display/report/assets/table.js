// The table of runs, its order and its filter.

const metricText = (value) => (value === null ? "NaN" : text(value, 4));
const columns = [
  { name: "run", value: (run) => run.id },
  ...report.keys.map((name) => ({ name, value: (run) => run.keys.get(name) })),
  { name: "state", value: (run) => run.state, isState: true },
  { name: "step", value: (run) => run.step, show: count },
  ...report.metrics.map((name) => ({ name, value: (run) => run.metrics.get(name), show: metricText })),
  { name: "restarts", value: (run) => run.restarts, show: count },
  { name: "goodput", value: (run) => run.goodput, show: percent },
  { name: "GPU-hours", value: (run) => run.gpu_hours, show: hours },
  { name: "allocated", value: (run) => run.allocated_s, show: duration },
];

// A word is a test such as loss<2, or else text to look for.
function testOf(word) {
  const [, name, sign, wanted] = word.match(/^(.+?)(<=|>=|!=|=|<|>)(.+)$/) ?? [];
  const column = columns.find((each) => each.name === name) ?? columns.find((each) => each.name.endsWith(`.${name}`));
  if (!column) {
    const wording = (run) => `${run.id} ${run.name} ${run.state} ${run.reason} ${keysText(run.keys)}`;
    return (run) => (run.wording ??= wording(run).toLowerCase()).includes(word.toLowerCase());
  }
  const number = wanted.endsWith("%") ? wanted.slice(0, -1) / 100 : Number(wanted);
  return (run) => {
    const value = column.value(run);
    if (sign === "=" || sign === "!=") return (value === number || text(value) === wanted) === (sign === "=");
    if (typeof value !== "number") return false;
    return (sign[0] === "<" ? value < number : value > number) || (sign[1] === "=" && value === number);
  };
}

function matchingRuns() {
  const tests = byId("filter").value.split(/[\s,]+(?![^[]*\])/).filter(Boolean).map(testOf);
  const among = view.group ? view.group.runs.map((place) => report.runs[place]) : report.runs;
  const runs = among.filter((run) => tests.every((test) => test(run)));
  if (!view.sort) return runs;
  const { value } = view.sort, direction = view.descending ? -1 : 1;
  const present = runs.filter((run) => value(run) != null);
  present.sort((a, b) => direction * compare(value(a), value(b)));
  return present.concat(runs.filter((run) => value(run) == null));
}

function headingOf(column) {
  const className = column.show ? "number" : "";
  column.heading = element("th", { className, title: column.name }, column.name);
  return onActivation(column.heading, () => {
    view.descending = view.sort === column && !view.descending;
    view.sort?.heading.removeAttribute("aria-sort");
    view.sort = column;
    column.heading.setAttribute("aria-sort", view.descending ? "descending" : "ascending");
    update();
  });
}

function rowOf(run) {
  const cells = columns.map((column) => {
    const shown = (column.show ?? text)(column.value(run));
    if (column.isState) return element("td", { className: run.state, title: run.reason }, shown);
    return element("td", column.show ? { className: "number" } : { title: shown }, shown);
  });
  cells[0].prepend(dot(run.colour));
  return onActivation(link(run, "row", element("tr", {}, ...cells)), () => choose(run));
}

function drawTable() {
  const [matching, all] = [view.matching.length, report.runs.length];
  const unlisted = matching - view.listed.length;
  byId("rows").replaceChildren(...view.listed.map(rowOf));
  byId("count").textContent =
    (matching < all ? `${count(matching)} of ${counted(all, "run")}` : counted(all, "run")) +
    (unlisted ? `; the first ${count(view.listed.length)} are listed and drawn` : "");
  byId("more").hidden = !unlisted;
  byId("more").textContent = `Show ${count(Math.min(unlisted, view.limit))} more`;
}
