"""Make the bundled long trace: `python figures/study/long_example.py FOLDER`.

It is the KV head of Granite's 32K haystack that attends most to the first fact that is asked for.
"""

import sys
from pathlib import Path

from cases import Case

import ffd_lab as ffd

case = Case("granite", "haystack", 32768)
whole = ffd.traces.load(case.trace(Path(sys.argv[1])))
answer = case.questions()[0].references[0]
best = whole.heads_attending(answer)[0]
q, k, v, scale = whole.layer(best.layer)
group = q.shape[1] // len(k)
index = best.head // group
arrays = q[:, index * group : (index + 1) * group], k[[index]], v[[index]]
trace = ffd.traces.from_arrays(
    *({best.layer: x} for x in arrays),
    positions=whole.positions,
    scale=scale,
    tokens=whole.tokens,
    info=whole.info | {"kv_head": index},
)
trace.save(Path(ffd.traces.__file__).parent / "data/long_example.safetensors")
print(best, trace.find(answer), trace.text(-90))
