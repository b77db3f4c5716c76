"use strict";
// The data, from fit/page.py:
//   lists    The lists of rows to go through, each {name, title, noun, entries}. An entry has a
//            `row`, and may have `suggested`, `score`, `flagged` and `similar` rows. What it lacks
//            is not shown. A decision records its list's name. The random sample's list also has
//            `needs`: for some widths of the interval, how many of its rows must be checked.
//   rows     By row: its given label, item, fingerprint, cells, picture and any votes.
//   earlier  The decisions that the workdir holds, as lines of a file of decisions.
//   key      Names the review in the browser's storage. `round` names this fit.
// Its text only ever goes into textContent, so markup in it stays text.
const data = JSON.parse(document.getElementById("review-data").textContent);
const { classes, rows, lists } = data;
const DROPPED = ""; // As the workdir and the browser keep it. A file has `data.drop`.
const WITHDRAWN = data.withdrawn;
const SHOWN_COLUMNS = 40;
const SHOWN_CHARACTERS = 600;
const SHOWN_DECISIONS = 200;
const PICTURE_HEIGHT = 240;
const byId = (id) => document.getElementById(id);
const keyOf = (line) => line.fingerprint || line.item;
const earlier = new Map(data.earlier.map((line) => [keyOf(line), line]));

// What the browser remembers ------------------------------------------------------------------

// `steps` are the decisions made here, oldest first. Each has its `line`, the `round` of its page,
// the label that the workdir had for that row `before`, and whether it has been `saved`.
// `undone` are steps that were saved and then undone, so that the next file must take them back.
// `list` is the name of the list that was open.
let memory = { steps: [], undone: [], path: "~/Downloads/decisions.csv" };
const storageKey = `robust_clip decisions ${data.key}`;
const rowOf = new Map(Object.entries(rows).map(([row, { fingerprint }]) => [fingerprint, Number(row)]));

function load() {
  try {
    memory = JSON.parse(localStorage.getItem(storageKey)) ?? memory;
  } catch {
    byId("unsaved").hidden = false;
  }
}

// The data may have been sorted since a step of another round, so its row is found again.
function placed(step) {
  if (step.round === data.round) return step.line;
  const row = rowOf.get(step.line.fingerprint) ?? null;
  return Object.assign(step.line, { row, item: rows[row]?.item ?? step.line.item });
}

function store() {
  try {
    localStorage.setItem(storageKey, JSON.stringify(memory));
  } catch {
    byId("unsaved").hidden = false;
  }
}

// Once a step is in a file, the file speaks for it, with any edits. So of other rounds only the
// unsaved steps count, and only on rows of which the workdir has heard nothing since.
function counts(step) {
  if (step.round === data.round) return true;
  return !step.saved && step.before === earlier.get(keyOf(step.line))?.label;
}

const steps = () => memory.steps.filter(counts);

// The latest line for each row, withdrawals included.
function lines() {
  return new Map([...earlier, ...steps().map(placed).map((line) => [keyOf(line), line])]);
}

// The stamp lets a workdir tell a decision that it has applied before from a new one that is alike.
function record(decided) {
  const line = { ...decided, stamp: `p${Date.now().toString(36)}-${memory.steps.length}` };
  memory.steps.push({ line, round: data.round, before: earlier.get(keyOf(line))?.label });
  store();
}

// Deciding ------------------------------------------------------------------------------------

let list = lists[0];
let place = 0; // One past the last entry is the end of the list, where nothing can be decided.
let allColumns = false;
let allDecisions = false;
const entry = () => list?.entries[place];
const stands = (line) => line !== undefined && line.label !== WITHDRAWN;
const lineOf = (row, known = lines()) => known.get(rows[row].fingerprint);
const sample = lists.find((one) => one.needs);

// The sample shows and counts only its own checks. A row that was decided as a suspect, beside our
// suggestion, is asked again.
function lineIn(from, row, known = lines()) {
  const line = lineOf(row, known);
  return from !== sample || line?.list === sample.name ? line : undefined;
}

// The place of a list's first undecided row, or its end.
function firstOpen(from, known = lines()) {
  const open = from.entries.findIndex(({ row }) => !stands(lineIn(from, row, known)));
  return open < 0 ? from.entries.length : open;
}

// Earlier rounds are all decided, so they are read from the top.
const startOf = (one) => (one.name === "earlier" ? 0 : firstOpen(one));

function go(toList, toPlace) {
  if (toList !== list) {
    memory.list = toList.name;
    store();
  }
  list = toList;
  place = Math.min(Math.max(toPlace, 0), list.entries.length);
  byId("other").value = "";
  say("");
  show();
  // The next row is read from its top, however far down the last one was.
  if (byId("review").getBoundingClientRect().top < 0) byId("review").scrollIntoView();
}

function goToRow(row) {
  const holder = [list, ...lists].find((one) => one?.entries.some((e) => e.row === row));
  if (!holder) return show();
  go(holder, holder.entries.findIndex((e) => e.row === row));
  if (!isInView()) byId("review").scrollIntoView();
}

// Whether the first line of the row's own contents, below its name and label, is on the screen.
function isInView() {
  const table = byId("compare").querySelector("table");
  if (!table) return false;
  const first = table.rows[Math.min(2, table.rows.length - 1)].getBoundingClientRect();
  const belowDesk = table.getBoundingClientRect().bottom > byId("desk").getBoundingClientRect().bottom;
  return belowDesk && first.top + Math.min(first.height, PICTURE_HEIGHT) <= window.innerHeight;
}

function decide(label) {
  if (!entry()) return;
  if (!isInView()) {
    byId("review").scrollIntoView();
    if (isInView()) return say("That row was out of view, so nothing was decided. Here it is.");
  }
  const { row } = entry();
  const { given, item, fingerprint } = rows[row];
  // Second thoughts on a row neither take it out of the sample nor put it in.
  const before = lineOf(row)?.list;
  const from = list.name === "earlier" || (before && before === sample?.name) ? before : list.name;
  record({ row, label, given_label: given, item, fingerprint, list: from });
  go(list, label === WITHDRAWN ? place : place + 1);
}

function undo() {
  const step = steps().at(-1);
  if (!step) return;
  memory.steps.splice(memory.steps.indexOf(step), 1);
  if (step.saved) memory.undone.push(step);
  store();
  goToRow(step.line.row);
}

function matchingClasses() {
  const typed = byId("other").value.trim().toLowerCase();
  return classes.filter((name) => name.toLowerCase().includes(typed));
}

function decideTyped() {
  const typed = byId("other").value.trim();
  if (!typed) return;
  const lower = typed.toLowerCase();
  const fitting = [
    classes.filter((name) => name === typed),
    classes.filter((name) => name.toLowerCase() === lower),
    classes.filter((name) => name.toLowerCase().startsWith(lower)),
    matchingClasses(),
  ].find((names) => names.length);
  if (!fitting) return say(`No class is called “${typed}”.`);
  if (fitting.length > 1) {
    const named = fitting.slice(0, 6).join(", ") + (fitting.length > 6 ? ` and ${fitting.length - 6} more` : "");
    return say(`“${typed}” is ambiguous: it fits ${named}. Type more, or click one.`);
  }
  byId("other").blur();
  decide(fitting[0]);
}

// Saving --------------------------------------------------------------------------------------

function cell(value) {
  if (typeof value !== "string") return value ?? "";
  const formula = /^([\t\r]|\s*[=+\-@])/.test(value) && isNaN(value);
  return `"${formula ? "'" : ""}${value.replaceAll('"', '""')}"`;
}

function save() {
  const all = lines();
  for (const { line, round } of memory.undone) {
    if (round !== data.round) continue;
    // To go back is a new decision, even to one that the workdir has applied before.
    const restored = all.get(keyOf(line)) ?? { ...line, label: WITHDRAWN };
    all.set(keyOf(line), { ...restored, stamp: `${restored.stamp ?? ""}-${line.stamp ?? "undone"}` });
  }
  const written = [...all.values()].map((line) => (line.label === DROPPED ? { ...line, label: data.drop } : line));
  const body = written.map((line) => data.fields.map((field) => cell(line[field])));
  const text = [data.fields, ...body].map((fields) => `${fields.join(",")}\r\n`).join("");
  // A page is not told what the browser calls a download, so each gets a name that is free.
  const now = new Date();
  const local = new Date(now - now.getTimezoneOffset() * 60000).toISOString();
  const name = `decisions-${local.slice(0, 10)}-${local.slice(11, 23).replace(/\D/g, "")}.csv`;
  const file = new Blob([`\ufeff${text}`], { type: "text/csv" });
  Object.assign(element("a"), { href: URL.createObjectURL(file), download: name }).click();
  for (const step of steps()) Object.assign(step, { saved: true, round: data.round });
  memory.path = memory.path.replace(/[^/\\]*$/, name);
  store();
  show();
  say(`Saved as ${name}${all.size ? "" : ", with nothing decided"}. The commands above name that file.`);
}

// Showing -------------------------------------------------------------------------------------

function element(tag, text, className) {
  const made = document.createElement(tag);
  if (text !== undefined) made.textContent = text;
  if (className) made.className = className;
  return made;
}

function button(text, action, className) {
  const made = element("button", text, className);
  made.addEventListener("click", action);
  return made;
}

function say(text) {
  byId("message").textContent = text;
}

function nameOf(row) {
  const { item } = rows[row];
  return data.named && item && item !== `${row}` ? `row ${row}: ${item}` : `row ${row}`;
}

function outcome(line) {
  if (line === undefined) return "";
  if (line.label === WITHDRAWN) return "withdrawn";
  if (line.label === DROPPED) return "dropped";
  return line.label === line.given_label ? "kept" : `corrected to ${line.label}`;
}

function textCell(text) {
  if (text.length <= SHOWN_CHARACTERS) return element("td", text);
  const made = element("td", `${text.slice(0, SHOWN_CHARACTERS)}…`);
  made.append(button("Show all", () => made.replaceChildren(text)));
  return made;
}

function pictureCell(row) {
  const made = element("td");
  if (!rows[row].picture) return made;
  const picture = () => Object.assign(element("img"), { src: rows[row].picture, alt: nameOf(row) });
  const opener = button(undefined, () => {
    byId("enlarged").replaceChildren(picture(), `${nameOf(row)}. Click, or press Escape, to close.`);
    byId("enlarged").showModal();
  }, "picture");
  opener.title = "Enlarge";
  opener.append(picture());
  made.append(opener);
  return made;
}

function comparison(known) {
  const shown = [entry().row, ...(entry().similar ?? [])];
  const table = element("table");
  const addLine = (heading, cellOf) => table.insertRow().append(element("th", heading), ...shown.map(cellOf));
  addLine("", (row, i) => element("th", `${i ? "Similar" : "This one"}, ${nameOf(row)}`));
  addLine("Label", (row) => {
    const line = lineIn(list, row, known);
    return element("td", rows[row].given + (stands(line) ? ` (${outcome(line)})` : ""), "label");
  });
  if (shown.some((row) => rows[row].picture)) addLine("", pictureCell);
  const columns = allColumns ? data.columns : data.columns.slice(0, SHOWN_COLUMNS);
  columns.forEach((column, i) => addLine(column, (row) => textCell(rows[row].cells[i])));
  if (columns.length < data.columns.length) {
    return [table, button(`Show all ${data.columns.length} columns`, () => {
      allColumns = true;
      show();
    })];
  }
  return data.left_out ? [table, element("p", `The file has ${data.left_out} more columns.`, "quiet")] : [table];
}

function ending(open) {
  const made = element("p", "This is the end of the list. ");
  made.id = "end";
  made.append(open ? `Still undecided: ${open}. ` : "Every row in it is decided. ");
  if (open) made.append(button("Go to the first of those", () => go(list, firstOpen(list))), " ");
  made.append("Save your decisions, and then run one of the commands at the top.");
  return [made];
}

function advice() {
  const { row, suggested, score, flagged } = entry();
  const { given, votes } = rows[row];
  let text = given ? `Labelled ${given}` : "Not labelled";
  if (suggested !== undefined) text += suggested === given ? ", likely right" : `, suggested ${suggested}`;
  if (score !== undefined) text += `. Score ${score.toFixed(3)}, ${flagged ? "flagged" : "not flagged"}`;
  if (votes?.length && list !== sample) text += `. Votes: ${votes.map(([name, count]) => `${count} for ${name}`).join(", ")}`;
  return `${text}.`;
}

function showRow(known) {
  const { entries, noun } = list;
  const here = entry();
  const line = here && lineIn(list, here.row, known);
  const done = entries.filter(({ row }) => stands(lineIn(list, row, known))).length;
  const where = here ? `${noun} ${place + 1} of ${entries.length}` : `End of all ${entries.length}`;
  byId("progress").textContent = `${where}; ${done} decided`;
  byId("row-name").textContent = here ? `${nameOf(here.row).replace("r", "R")}.` : "";
  byId("suspect").textContent = byId("suspect").title = here ? advice() : "No row is left in this list.";
  byId("decision").textContent = outcome(line);
  byId("compare").replaceChildren(...(here ? comparison(known) : ending(entries.length - done)));
  const enabled = {
    keep: here && rows[here.row].given,
    accept: here?.suggested && here.suggested !== rows[here.row].given,
    drop: here,
    other: here,
    withdraw: stands(line),
    previous: place > 0,
    next: here,
    undo: steps().length,
  };
  for (const [id, on] of Object.entries(enabled)) byId(id).disabled = !on;
  lists.forEach((one, i) => byId("lists").children[i].setAttribute("aria-pressed", one === list));
  byId("accept").hidden = list === sample;
  byId("plan").hidden = list !== sample;
  if (list === sample) showPlan(firstOpen(sample, known), done);
  showClasses();
}

// Only the checks before the first gap count, since people skip the hard rows.
function showPlan(counted, done) {
  const more = sample.needs[byId("width").selectedIndex].rows - counted;
  let text = more > 0 ? `check about ${more} more; each fit refines that.` : "you have checked enough.";
  if (counted < done) text = `go back to random row ${counted + 1}: the checks after a gap do not count.`;
  byId("needed").textContent = text;
}

function showClasses() {
  const matching = new Set(matchingClasses());
  classes.forEach((name, i) => {
    Object.assign(byId("classes").children[i], { hidden: !matching.has(name), disabled: !entry() });
  });
}

function showDecisions(known) {
  const newest = [...known.values()].reverse();
  const shown = allDecisions ? newest : newest.slice(0, SHOWN_DECISIONS);
  const made = new Map(steps().map((step) => [step.line, step.saved ? "saved" : "not saved yet"]));
  const listed = new Set(lists.flatMap((one) => one.entries.map(({ row }) => row)));
  const table = element("table");
  table.insertRow().append(...["Row", "Item", "Given label", "Decision", "When", ""].map((text) => element("th", text)));
  for (const line of shown) {
    const when = made.has(line) ? `this round, ${made.get(line)}` : "an earlier round";
    const actions = element("td");
    if (listed.has(line.row)) actions.append(button("Change", () => goToRow(line.row)));
    if (stands(line)) {
      actions.append(button("Withdraw", () => {
        record({ ...line, label: WITHDRAWN });
        show();
      }));
    }
    const texts = [line.row ?? (made.has(line) ? "" : "gone"), line.item, line.given_label, outcome(line), when];
    table.insertRow().append(...texts.map((text) => element("td", text)), actions);
  }
  byId("decided-table").replaceChildren(table);
  if (shown.length < newest.length) {
    byId("decided-table").append(button(`Show all ${newest.length}`, () => {
      allDecisions = true;
      show();
    }));
  }
  byId("decided").hidden = !newest.length;
  byId("decided-count").textContent = `Decisions so far: ${newest.filter(stands).length}`;
}

function showCommands() {
  const path = memory.path.trim();
  const quoted = /^[\w~/.:-]+$/.test(path) ? path : `'${path.replaceAll("'", "'\\''")}'`;
  if (byId("saved-as").value !== memory.path) byId("saved-as").value = memory.path;
  for (const flag of document.querySelectorAll(".decisions-flag")) {
    flag.textContent = path ? ` --decisions=${quoted}` : "";
  }
}

function show() {
  const known = lines();
  if (list) showRow(known);
  showDecisions(known);
  showCommands();
}

// Keys and clicks -----------------------------------------------------------------------------

const actions = {
  keep: () => decide(rows[entry().row].given),
  accept: () => decide(entry().suggested),
  drop: () => decide(DROPPED),
  withdraw: () => decide(WITHDRAWN),
  previous: () => go(list, place - 1),
  next: () => go(list, place + 1),
  undo,
  save,
};
const keys = { k: "keep", a: "accept", d: "drop", w: "withdraw", u: "undo", s: "save", ArrowLeft: "previous", ArrowRight: "next" };
const onlyMoves = (id) => id === "previous" || id === "next";

for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", action);
byId("classes").append(...classes.map((name) => button(name, () => decide(name))));
byId("lists").append(...lists.map((one) => button(one.title, () => go(one, startOf(one)))));
for (const { width } of sample?.needs ?? []) {
  byId("width").add(new Option(Math.round(100 * width), width, false, width === 0.1));
}
byId("width").addEventListener("change", (event) => {
  event.target.blur(); // Or the arrow keys would go on changing it.
  show();
});
byId("enlarged").addEventListener("click", () => byId("enlarged").close());
byId("saved-as").addEventListener("input", (event) => {
  memory.path = event.target.value;
  store();
  showCommands();
});
byId("other").addEventListener("input", () => {
  say("");
  showClasses();
});

byId("start-measuring")?.addEventListener("click", () => {
  go(sample, firstOpen(sample));
  byId("review").scrollIntoView();
});

// A button that the pointer gave the focus would be pressed by Space or Enter, for the next row.
document.addEventListener("mousedown", (event) => {
  if (!event.target.closest("button")) return;
  event.preventDefault();
  document.activeElement.blur();
});

document.addEventListener("click", (event) => {
  const target = event.target.closest("button, dialog");
  if (!target || !event.detail) return; // A key that presses a button makes a click of no count.
  target.blur();
  // The second half of a double click would land on a row that has only just appeared.
  if (event.detail > 1 && !onlyMoves(target.id)) event.stopPropagation();
}, true);

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  // A held key repeats faster than anyone can read.
  if (event.repeat && key === "Enter") return event.preventDefault();
  if (event.target === byId("other")) {
    if (key === "Enter") decideTyped();
    if (key === "Escape") {
      byId("other").blur();
      go(list, place);
    }
  }
  if (event.target.matches("input, select") || byId("enlarged").open) return;
  if (key !== "c" && !Object.hasOwn(keys, key)) return;
  event.preventDefault();
  if (key === "c") return byId("other").focus();
  if (!event.repeat || onlyMoves(keys[key])) byId(keys[key]).click();
  // With no pointer to keep over a button, the row can have the whole screen.
  if (key !== "s") byId("review").scrollIntoView();
});

// Another tab of the same report must not write over this one's work.
window.addEventListener("storage", () => {
  load();
  show();
});

load();
list = lists.find((one) => one.name === memory.list) ?? list;
if (list) place = startOf(list);
show();
