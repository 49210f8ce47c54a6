// `parts.Fence`. The menus and buttons of ipywidgets would let a notebook have their keys.

import { keepKey } from "./dom.js";

function render({ el: own }) {
  let explorer;
  const leave = () => explorer.parentElement.closest("[tabindex]")?.focus({ preventScroll: true });
  const onEscape = (event) => event.key === "Escape" && !event.isComposing && leave();
  // It gets its size once it is on the page, and only then has an explorer around it.
  new ResizeObserver(() => {
    explorer = own.closest(".ffd-explorer");
    explorer?.setAttribute("tabindex", -1); // or a click between its controls would focus the cell
    explorer?.addEventListener("keydown", keepKey);
    explorer?.addEventListener("keydown", onEscape, true);
  }).observe(own);
  // JupyterLab leaves the focus where it is when the cell's margin is clicked.
  const onPress = ({ target }) =>
    explorer?.contains(document.activeElement) && !explorer.contains(target) && leave();
  document.addEventListener("pointerdown", onPress, true);
  return () => document.removeEventListener("pointerdown", onPress, true);
}

export default { render };
