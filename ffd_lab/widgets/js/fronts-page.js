// The curves of a sweep in a saved page.

import { showFronts } from "./fronts.js";

export function showSaved(parent, { data, state }) {
  const update = showFronts(parent, {
    data: () => data,
    state: () => state,
    set(changes) {
      Object.assign(state, changes);
      update();
    },
  });
}
