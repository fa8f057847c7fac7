// A lane for each run: a bar for each attempt, and a mark for what ended it.

const STOPS = ["preempted", "time_limit", "cancelled"];
const GAPS_S = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 172800, 604800];

function attemptLines(run, { number, started, ended, from_step, action, fault }) {
  const lines = [`${run.id}, attempt ${number}`, `${date(started)}, for ${duration(ended - started)}, from step ${count(from_step)}`];
  if (fault) {
    const where = [["rank", fault.rank], ["on", fault.host], ["at step", fault.step]];
    lines.push(`${fault.cause.replaceAll("_", " ")}: ${fault.message}`);
    lines.push(where.filter(([, value]) => value !== null).flat().join(" "));
  }
  return [...lines, action && `decision: ${action}`];
}

function laneOf(run, origin, share) {
  const track = element("div", { className: "track" });
  for (const attempt of run.attempts) {
    const { started, ended, fault } = attempt;
    const add = (className, style) => {
      const onmousemove = (event) => showTip(event, attemptLines(run, attempt));
      track.append(element("i", { className, style, onmousemove, onmouseleave: (event) => showTip(event, null) }));
    };
    add("attempt", `left: ${share(started - origin)}; width: ${share(ended - started)}`);
    if (fault) add(STOPS.includes(fault.cause) ? "fault stop" : "fault", `left: ${share(ended - origin)}`);
  }
  const name = element("span", { title: keysText(run.keys) }, dot(run.colour), run.id);
  return link(run, "lane", element("div", { className: "lane" }, name, track));
}

function drawTimeline() {
  const runs = view.listed.filter((run) => run.attempts.length), isClock = byId("clock").checked;
  const start = (run) => run.attempts[0].started;
  const earliest = Math.min(...runs.map(start));
  const origin = (run) => (isClock ? earliest : start(run));
  const length = Math.max(1, ...runs.map((run) => run.attempts.at(-1).ended - origin(run)));
  const share = (seconds) => `${(100 * seconds) / length}%`;
  const most = Math.max(2, Math.floor(byId("timeline").clientWidth / 170));
  const gap = GAPS_S.find((each) => length / each <= most) ?? length / most;
  const ticks = Array.from({ length: Math.ceil((0.92 * length) / gap) }, (_, i) => {
    const label = isClock ? date(earliest + i * gap, gap < 60 ? { second: "2-digit" } : {}) : duration(i * gap);
    return element("span", { style: `left: ${share(i * gap)}` }, label);
  });
  const meaning = element("span", {}, isClock ? "your local time" : "since its first start");
  const axis = element("div", { className: "lane axis" }, meaning, element("div", { className: "track" }, ...ticks));
  byId("timeline").replaceChildren(axis, ...runs.map((run) => laneOf(run, origin(run), share)));
}
