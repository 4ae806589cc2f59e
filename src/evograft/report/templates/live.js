// Asks for the report every second, and changes only the nodes that differ. The others keep what
// the reader did to them: an open section, a selection or the focus.
const POLL_MS = 1000;
const notice = document.getElementById("connection");

// Lists are reordered as a run goes, so a section is known by its heading and not by its place.
function keyOf(node) {
  const heading = node.nodeName === "DETAILS" && node.querySelector(".number, .what");
  const name = node.id || node.dataset?.key || heading?.textContent || "";
  return `${node.nodeName} ${name}`;
}

function patch(old, fresh) {
  if (old === notice || old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  const unmatched = Map.groupBy(old.childNodes, keyOf);
  const children = [...fresh.childNodes].map((child) => {
    const match = unmatched.get(keyOf(child))?.shift();
    if (match) patch(match, child);
    return match ?? child;
  });
  for (const child of [...unmatched.values()].flat()) child.remove();
  let next = old.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else old.insertBefore(child, next);
  }
}

function show(fresh) {
  const inView = [...document.querySelectorAll("h2, summary, figure, details[open]")]
    .map((node) => [node, node.getBoundingClientRect()])
    .filter(([node, box]) => node.checkVisibility() && box.bottom > 0 && box.top < innerHeight)
    .sort(([a], [b]) => Boolean(b.open) - Boolean(a.open)); // an open section is being read
  const scrolled = [...document.querySelectorAll(".diff, .text, .rail, .scroll")]
    .map((node) => [node, node.scrollTop])
    .filter(([, top]) => top);
  document.title = fresh.title;
  patch(document.body, fresh.body);
  for (const [node, top] of scrolled) node.scrollTop = top;
  const [anchor, box] = inView.find(([node]) => node.isConnected) ?? [];
  if (anchor && scrollY) scrollBy(0, anchor.getBoundingClientRect().top - box.top);
}

async function refresh() {
  const headers = { "If-None-Match": document.body.dataset.version };
  const reply = await fetch(location.pathname, { headers }).catch(() => null);
  const text = await reply?.text();
  if (reply?.status === 200) show(new DOMParser().parseFromString(text, "text/html"));
  notice.hidden = reply?.status === 200 || reply?.status === 304;
  const cause = reply?.status === 503 ? text : "Its `evograft watch` command has ended.";
  if (!notice.hidden) notice.textContent = `This page is not being updated. ${cause}`;
}

(async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
})();
