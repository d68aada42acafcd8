// Keeps #live fresh, and saves some clicks. Every page works without it.
"use strict";

let moved = 0;
document.addEventListener("pointermove", () => (moved = Date.now()));

async function refresh() {
  const live = document.getElementById("live");
  if (!live || "ended" in live.dataset) return;
  // Rows must not move under someone who is about to click or is reading a selection.
  const busy = () => Date.now() - moved < 1500 || live.querySelector(":focus-visible") || !getSelection().isCollapsed;
  if (!document.hidden && !busy()) {
    let fresh = null;
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(20000) });
      fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
    } catch {
      // The notice below says so.
    }
    document.getElementById("stale").hidden = Boolean(fresh);
    if (fresh && !busy()) {
      const [before, after] = [live, fresh].map((root) => root.querySelectorAll("details"));
      if (before.length === after.length) before.forEach((old, index) => (after[index].open = old.open));
      const scrolled = live.querySelector(".graph")?.scrollLeft;
      live.replaceWith(fresh);
      fresh.querySelector(".graph")?.scrollTo(scrolled, 0);
    }
  }
  setTimeout(refresh, 5000);
}

setTimeout(refresh, 5000);
document.getElementById("go-on")?.submit();
document.getElementById("pick-all")?.addEventListener("change", ({ target }) => {
  for (const box of document.querySelectorAll("input[name=id]")) box.checked = target.checked;
});
