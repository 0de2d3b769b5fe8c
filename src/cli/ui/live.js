// Keeps the page current by fetching it again. Every page also works without this.
"use strict";

const PAUSE_MS = 2000;
// A page that is slow to make is asked for less often, so that it takes little from a job.
const PAUSE_OVER_WORK = 10;

const main = document.querySelector("main");
const lost = document.getElementById("lost");
let shown = main.innerHTML;

function isInUse() {
  return document.activeElement.closest("form") || !getSelection().isCollapsed;
}

// What was typed, and the link that has the keyboard, outlast the new content.
function show(page) {
  const fresh = page.querySelector("main");
  if (fresh.innerHTML === shown || isInUse()) return;
  const { activeElement } = document;
  const same = () => [...main.querySelectorAll("a")].filter(
    (link) => link.getAttribute("href") === activeElement.getAttribute("href"),
  );
  const place = same().indexOf(activeElement);
  const typed = [...main.querySelectorAll("input[id], select[id]")];
  shown = fresh.innerHTML;
  document.title = page.title;
  main.replaceChildren(...fresh.childNodes);
  for (const { id, value } of typed) {
    const field = document.getElementById(id);
    if (field) field.value = value;
  }
  same()[place]?.focus({ preventScroll: true });
}

async function refresh() {
  const started = performance.now();
  if (!document.hidden) {
    try {
      const response = await fetch(location.href);
      show(new DOMParser().parseFromString(await response.text(), "text/html"));
      lost.textContent = "";
    } catch {
      lost.textContent = "seedbank ui does not answer, so this page is out of date.";
    }
  }
  setTimeout(refresh, Math.max(PAUSE_MS, PAUSE_OVER_WORK * (performance.now() - started)));
}

setTimeout(refresh, PAUSE_MS / 4);
