// Keeps #live fresh, and saves some clicks. Every page works without it.
"use strict";

let pressed = false;
let moved = 0;
document.addEventListener("pointermove", () => (moved = Date.now()));
document.addEventListener("pointerdown", () => (pressed = true));
for (const end of ["pointerup", "pointercancel", "contextmenu"]) document.addEventListener(end, () => (pressed = false));

const selecting = (live) => !getSelection().isCollapsed && getSelection().containsNode(live, true);
const showHeld = (live) => (document.getElementById("held").hidden = !selecting(live));
const signature = (node) => ["href", "name", "value"].map((name) => node.getAttribute(name)).join() + node.tagName;

// What the reader has opened, scrolled to or focused stays so.
function replace(live, fresh) {
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const [before, after] = [live, fresh].map((root) => all(root, "details"));
  if (before.length === after.length) before.forEach((old, index) => (after[index].open = old.open));
  const scrolled = all(live, "section[id], .graph").map((box) => [box.id ? `#${box.id}` : ".graph", box.scrollLeft]);
  const focused = live.contains(document.activeElement) && document.activeElement;
  const twins = (root) => all(root, focused.tagName).filter((node) => signature(node) === signature(focused));
  const twin = focused && twins(fresh)[twins(live).indexOf(focused)];
  live.replaceWith(fresh);
  if (twin) twin.focus({ preventScroll: true });
  for (const [selector, left] of scrolled) fresh.querySelector(selector)?.scrollTo(left, 0);
}

async function refresh() {
  const live = document.getElementById("live");
  if (!live || "ended" in live.dataset) return;
  if (!document.hidden && !selecting(live)) {
    let fresh = null;
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(20000) });
      fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
    } catch {
      // The notice below says so.
    }
    document.getElementById("stale").hidden = Boolean(fresh);
    // Rows must not move under someone who is about to click. That can put a refresh off, but never stop it.
    for (let waits = 0; waits < 20 && (pressed || Date.now() - moved < 1000); waits++) {
      await new Promise((resume) => setTimeout(resume, 250));
    }
    if (fresh && !selecting(live)) replace(live, fresh);
  }
  showHeld(document.getElementById("live"));
  setTimeout(refresh, 5000);
}

setTimeout(refresh, 5000);
document.addEventListener("selectionchange", () => {
  if (getSelection().isCollapsed) document.getElementById("held")?.setAttribute("hidden", "");
});
document.getElementById("go-on")?.submit();
const search = document.getElementById("search-on");
if (search) location.replace(search.href);
document.getElementById("pick-all")?.addEventListener("change", ({ target }) => {
  for (const box of document.querySelectorAll("input[name=id]")) box.checked = target.checked;
});
