// A slider with a box for its number.

import { digits, el, setText } from "./dom.js";

/**
 * `slide(value)` is called during a drag, `rest()` at its end, and `nudge(steps)` for an arrow key.
 * `type(value)` is given what was typed, and may return why that cannot be.
 */
export function knob({ slide, rest, nudge, type }) {
  let shown = {};
  const name = el("span.ffd-knob-name");
  const unit = el("span");
  const complaint = el("span.ffd-complaint", { role: "alert" });
  const slider = el("input", {
    type: "range",
    step: "any", // a browser would round the value to any other
    oninput: () => slide(Number(slider.value)),
    onchange: rest,
    onkeydown(event) {
      const steps = {
        ArrowRight: 1,
        ArrowUp: 1,
        ArrowLeft: -1,
        ArrowDown: -1,
        PageUp: 10,
        PageDown: -10,
      };
      if (!steps[event.key]) return;
      event.preventDefault();
      nudge(steps[event.key]);
    },
  });
  const enter = () => {
    if (box.value === shown.text) return;
    const [typed, value] = [box.value, numberIn(box.value, shown.percent)];
    box.value = shown.text;
    complaint.textContent = Number.isNaN(value)
      ? `“${typed}” is not a number.`
      : (type(value) ?? "");
  };
  const box = el("input", {
    type: "text",
    inputMode: "decimal",
    onchange: enter,
    // JupyterLab cancels Enter, so that no change follows it.
    onkeydown: (event) => void (event.key === "Enter" && enter()),
  });
  return {
    el: el("div.ffd-knob", {}, name, slider, box, unit, complaint),
    show(now) {
      const text = now.percent ? digits(100 * now.value, 6) : digits(now.value);
      if (text !== shown.text) [box.value, complaint.textContent] = [text, ""];
      if (String(now.span) !== String(shown.span)) [slider.min, slider.max] = now.span;
      shown = { ...now, text };
      slider.value = now.value;
      setText(name, now.name);
      setText(unit, now.percent ? "%" : (now.unit ?? ""));
      slider.ariaLabel = now.name;
      slider.ariaValueText = text;
      box.ariaLabel = `${now.name} as a number`;
    },
  };
}

/** "10%" is a tenth in any box. A comma is a decimal mark, unless it might group thousands. */
function numberIn(text, inPercent) {
  const match = /^([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(%?)$/i.exec(text.trim());
  if (!match || /^[-+]?[1-9]\d{0,2},\d{3}$/.test(match[1])) return NaN;
  const value = Number(match[1].replace(",", "."));
  return inPercent || match[2] ? Number(digits(value / 100)) : value;
}
