// This reloads the report of a live run, and says so if no driver has rewritten the file lately.
{
  const { written, reloadSeconds, staleSeconds } = document.currentScript.dataset;
  const sections = [...document.querySelectorAll("details")];
  const state = history.state ?? {};
  for (const section of sections) section.open = state[section.id] ?? section.open;

  if (Date.now() / 1000 - written > staleSeconds) {
    const status = document.querySelector(".status");
    [status.className, status.textContent] = ["status dead", "not updated"];
    document.getElementById("stale").hidden = false;
  }
  setInterval(() => {
    if (document.hidden || !getSelection().isCollapsed) return;
    history.replaceState(Object.fromEntries(sections.map((one) => [one.id, one.open])), "");
    location.reload(); // Unlike a meta refresh, this keeps the scroll position in every browser.
  }, 1000 * reloadSeconds);
}
