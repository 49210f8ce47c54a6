// The linked view in a notebook, where `linked.LinkedView` works out each scene when it is needed.

import { unpack } from "./packed.js";
import { LinkedView } from "./view.js";

function render({ model, el: parent }) {
  const opened = new WeakMap();
  const open = (name) => {
    const packed = model.get(name);
    if (!opened.has(packed)) opened.set(packed, packed.byteLength ? unpack(packed) : undefined);
    return opened.get(packed);
  };
  const waiting = new Map();
  const view = new LinkedView(parent, {
    live: true,
    about: () => open("about"),
    scenes: () => Promise.all([open("scene"), open("rival")]),
    state: () => model.get("state"),
    rules: () => model.get("rules"),
    version: () => model.get("version"),
    set(changes) {
      model.set("state", { ...model.get("state"), ...changes });
      model.save_changes();
    },
    overview: (layer, kvHead) =>
      new Promise((resolve) => {
        waiting.set(`${layer},${kvHead}`, resolve);
        model.send({ layer, kv_head: kvHead });
      }),
  });
  model.on("msg:custom", async ({ layer, kv_head: kvHead, version }, [packed]) => {
    const resolve = waiting.get(`${layer},${kvHead}`);
    waiting.delete(`${layer},${kvHead}`);
    resolve?.({ overview: await unpack(packed), version });
  });
  for (const name of ["state", "scene", "rival", "version"])
    model.on(`change:${name}`, () => view.update());
  view.update();
}

export default { render };
