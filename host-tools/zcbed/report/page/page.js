"use strict";
// Guest output reaches the page through textContent only.
const PAGE_SIZE = 200;
const FIELDS = [
  "kernel", "topology", "id", "outcome", "change", "before", "promise", "repeat", "explain",
  "console", "pcap", "timeline",
];
const URGENCY = { fail: 1, error: 2, known: 3, pass: 4, skip: 5 };

const { rows, texts, files } = JSON.parse(document.getElementById("data").textContent);
const results = rows.map((row) => ({
  ...Object.fromEntries(FIELDS.map((name, i) => [name, texts[row[i]]])),
  findings: row.slice(FIELDS.length).map((number) => texts[number]), // Label and text in turn.
}));
const urgency = (result) => (result.change === "regressed" ? 0 : URGENCY[result.outcome]);
results.sort((a, b) => urgency(a) - urgency(b));

const filters = document.getElementById("filters");
const list = document.getElementById("list");
const more = document.getElementById("more");
let matching = [];

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function fileLink(name) {
  if (!Object.hasOwn(files, name)) return element("span", `${name} (not kept)`);
  const link = element("a", name);
  if (files[name] === null) {
    link.href = `./${name.split("/").map(encodeURIComponent).join("/")}`;
  } else {
    link.href = `data:application/octet-stream;base64,${files[name]}`;
    link.download = name.split("/").pop();
  }
  return link;
}

function evidence(result) {
  const plain = (text) => element("span", text);
  const block = (text) => Object.assign(element("pre", text), { tabIndex: 0 });
  const parts = [
    ["promise", result.promise, plain],
    ...result.findings.flatMap((label, i) => (i % 2 ? [] : [[label, result.findings[i + 1], block]])),
    ["timeline", result.timeline, block],
    ["pcap", result.pcap, fileLink],
    ["console", result.console, fileLink],
    ["repeat", result.repeat, block],
    ["explain", result.explain, block],
  ];
  const terms = element("dl");
  for (const [label, text, render] of parts.filter(([, text]) => text)) {
    terms.append(element("dt", label));
    terms.appendChild(element("dd")).append(render(text));
  }
  return terms;
}

function entry(result) {
  const details = element("details");
  const summary = details.appendChild(element("summary"));
  summary.append(element("span", result.outcome, result.outcome));
  if (result.change) summary.append(element("span", `${result.change}, was ${result.before}`, "change"));
  summary.append(element("code", result.id.replace(/^guest-tests\//, "")), element("span", result.kernel, "quiet"));
  details.append(evidence(result));
  return details;
}

function isShown(result, show) {
  if (show === "attention") return result.change || urgency(result) <= URGENCY.error;
  if (show === "changed") return result.change;
  return !show || show === result.outcome || show === result.change;
}

function showMore() {
  const start = list.childElementCount;
  list.append(...matching.slice(start, start + PAGE_SIZE).map(entry));
  more.hidden = list.childElementCount === matching.length;
  const cut = more.hidden ? "" : `; the first ${list.childElementCount} are shown`;
  document.getElementById("count").textContent = `${matching.length} of ${results.length} results match${cut}.`;
  return list.children[start];
}

function applyFilters() {
  const { show, kernel, topology, search } = Object.fromEntries(new FormData(filters));
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  const hasWords = (result) => {
    const text = [result.id, ...result.findings.filter((_, i) => i % 2)].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  matching = results.filter((result) => isShown(result, show)
    && (!kernel || kernel === result.kernel)
    && (!topology || topology === result.topology)
    && (!words.length || hasWords(result)));
  list.replaceChildren();
  const first = showMore();
  if (first && urgency(matching[0]) <= URGENCY.error) first.open = true;
}

filters.addEventListener("input", applyFilters);
filters.addEventListener("submit", (event) => event.preventDefault());
more.addEventListener("click", () => showMore().firstChild.focus());
document.getElementById("grid").addEventListener("click", ({ target }) => {
  if (!target.dataset.kernel) return;
  filters.elements.show.value = "";
  filters.elements.kernel.value = target.dataset.kernel;
  filters.elements.topology.value = target.dataset.topology;
  applyFilters();
  document.getElementById("tests").focus();
});
if (!results.some((result) => isShown(result, "attention"))) filters.elements.show.value = "";
applyFilters();
