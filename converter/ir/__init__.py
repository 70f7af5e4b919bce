"""What a graph and its operators are.

There is one mechanism for each of these jobs:

- Translating a symbolic size to text, arrays, tensors or layers: `symbolic/arithmetic.py`.
- Whether a call is random: `may_draw` and `is_random` in `traits.py`.
- Whether two calls give one value, and a constant's value: `call_key` and `evaluate` in `analysis/values.py`.
- Adding a call to a graph: `emit` in `graph.py`.
- Adding a function of several calls: `trace_function` and `splice` in `transforms/subgraph.py`.

Three things stand beside these, each for a reason. `tiling/graph_builder.py` is told its shapes, because
inferring them for thousands of nodes takes too long. `passes/ragged/recorder.py` calls `emit` from plain
torch code, which lets a padded form share lengths with the graph around it. `passes/evaluate.py` runs a whole
graph on real inputs in fp32, for calibration.
"""
