// Building elements, and the theme. Text only ever enters the page through text nodes.

const $ = (id) => document.getElementById(id);
const STATES = { fail: "Failed", unknown: "Unknown", missing: "Missing", pass: "Passed" };
const GLYPHS = { pass: "✓", met: "✓", fail: "✕", broken: "✕", unknown: "?", missing: "–" };
const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

function el(spec, attributes, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  return fill(node, ...children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const badge = (state, text) => el(`span.badge.${state}`, text ? null : { title: state }, GLYPHS[state], text && ` ${text}`);

function startTheme(button) {
  const root = document.documentElement.dataset;
  const remembered = (use) => {
    try {
      use(localStorage);
    } catch {
      // A sandboxed frame, as CI systems show artifacts in, has no storage.
    }
  };
  remembered((storage) => (root.theme = storage.getItem("evalmatrix-theme") ?? ""));
  button.addEventListener("click", () => {
    const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.theme = dark ? "light" : "dark";
    remembered((storage) => storage.setItem("evalmatrix-theme", root.theme));
  });
}
