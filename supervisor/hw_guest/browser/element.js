// Runs in the page. Answers {waiting: why} until the element is ready for `purpose`, then {value}.
async (selector, purpose, wanted) => {
  const squeezed = (text) => text.replace(/\s+/g, " ").trim();
  const everywhere = (root, css) => [
    ...root.querySelectorAll(css),
    ...[...root.querySelectorAll("*")].flatMap((host) => (host.shadowRoot ? everywhere(host.shadowRoot, css) : [])),
  ];
  const textOf = (node) => squeezed(node.matches("input[type=submit], input[type=button]") ? node.value : node.textContent);
  const matches = () => {
    if (selector.startsWith("text=")) {
      const text = selector.slice(5);
      const exact = /^".*"$/s.test(text);
      const has = (node) =>
        !node.matches("script, style, head, head *") &&
        (exact ? textOf(node) === text.slice(1, -1) : textOf(node).toLowerCase().includes(squeezed(text).toLowerCase()));
      return everywhere(document, "*").filter((node) => has(node) && ![...node.children].some(has));
    }
    if (selector.startsWith("xpath=") || selector.startsWith("//")) {
      const found = document.evaluate(selector.replace(/^xpath=/, ""), document, null, XPathResult.ORDERED_NODE_SNAPSHOT_TYPE);
      return Array.from({ length: found.snapshotLength }, (_, i) => found.snapshotItem(i));
    }
    return everywhere(document, selector.replace(/^css=/, ""));
  };
  const visible = (node) => {
    const box = node.getBoundingClientRect();
    return box.width > 0 && box.height > 0 && getComputedStyle(node).visibility === "visible";
  };

  if (purpose === "title") return { value: document.title };
  // These conclude something from what is not there, and that may be still to come.
  if (["text", "hidden", "detached"].includes(purpose) && document.readyState === "loading") return { waiting: "the page is still loading" };
  const all = matches();
  const element = all.find(visible);
  if (purpose === "detached") return all.length ? { waiting: "it is still there" } : {};
  if (purpose === "hidden") return element ? { waiting: "it is still visible" } : {};
  if (!all.length) return { waiting: "nothing matches" };
  if (purpose === "attached") return {};
  if (purpose === "text") return { value: (element ?? all[0]).innerText ?? (element ?? all[0]).textContent };
  // The caller needs these two as objects, which it fetches from here. A file input is often hidden.
  if (purpose === "frame" || purpose === "upload") {
    const found = (element ?? all[0]).control ?? element ?? all[0];
    const [css, name] = purpose === "frame" ? ["iframe, frame", "a frame"] : ["input[type=file]", "a file input"];
    if (!found.matches(css)) throw new Error(`the element is not ${name}`);
    if (wanted > 1 && !found.multiple) throw new Error("the input takes only one file");
    globalThis[Symbol.for("found element")] = found;
    return {};
  }
  if (!element) return { waiting: "it is not visible" };
  if (purpose === "visible") return {};

  const control = element.control ?? element;
  const isDisabled = control.matches(":disabled") || control.closest("[aria-disabled=true]");
  if (isDisabled && purpose !== "hover") return { waiting: "it is disabled" };
  if (purpose === "select") {
    if (!control.matches("select")) throw new Error("the element is not a <select>");
    if (wanted.length > 1 && !control.multiple) throw new Error("the <select> takes only one option");
    const options = [...control.options];
    const chosen = wanted.map((text) => options.find((o) => o.value === text) ?? options.find((o) => squeezed(o.label) === squeezed(text)));
    if (chosen.includes(undefined)) return { waiting: `it has no option ${JSON.stringify(wanted[chosen.indexOf(undefined)])}` };
    if (chosen.some((option) => option.matches(":disabled"))) return { waiting: "that option is disabled" };
    for (const option of options) option.selected = chosen.includes(option);
    for (const type of ["input", "change"]) control.dispatchEvent(new Event(type, { bubbles: true }));
    return { value: chosen.map((option) => option.value) };
  }
  if (purpose === "focus") return control.focus(), {};
  if (purpose === "fill") {
    const typed = control.matches("textarea, input:not([type=checkbox], [type=radio], [type=file], [type=submit], [type=button])");
    if (!typed && !control.isContentEditable) throw new Error("the element is not a text field");
    if (control.readOnly) return { waiting: "it is read-only" };
    control.focus();
    if (typed) control.select();
    else getSelection().selectAllChildren(control);
    // These take no typed text, so the caller sets their value.
    return { value: control.matches("[type=date], [type=time], [type=datetime-local], [type=month], [type=week], [type=color], [type=range]") };
  }

  element.scrollIntoViewIfNeeded(true);
  const place = () => [...element.getClientRects()].find((box) => box.width && box.height) ?? element.getBoundingClientRect();
  const frame = () => new Promise(requestAnimationFrame);
  await frame();
  const before = JSON.stringify(place());
  await frame();
  const box = place();
  if (JSON.stringify(box) !== before) return { waiting: "it is moving" };
  const x = (Math.max(box.left, 0) + Math.min(box.right, innerWidth)) / 2;
  const y = (Math.max(box.top, 0) + Math.min(box.bottom, innerHeight)) / 2;
  const top = element.getRootNode().elementFromPoint?.(x, y);
  if (!top || !(element.closest("button, a") ?? element).contains(top)) {
    element.scrollIntoView({ block: "center", behavior: "instant" });
    return { waiting: `it is covered by <${top?.localName}>` };
  }
  return { value: { x, y } };
}
