"""Python's loops whose number of trips is not known while tracing, as one loop in the graph.

    state, ys = zeros, []
    for t in range(x.shape[1]):          carried:    state
        state = cell(x[:, t], state)     collected:  ys
        ys.append(state)
    return torch.stack(ys, 1)

Any other loop is simply traced trip by trip. When the explorer meets a dynamic size in a loop's header, or a
tensor's value in the test that ends one, that loop is *rolled*: its body is traced once, for any trip. The
trip's number is then a symbol, and each tensor or number that the body changes is *carried*: it enters as an
unknown. The body must leave Python's state as it found it, but for those. That is the proof that all trips
are alike.

What a body changes is learned by tracing it. Each finding goes into the loop's *plan*, and the trace
starts again. If the first trip differs from the others, as when a state begins as None, it is *peeled*:
traced before the loop. A loop that cannot be rolled is traced trip by trip after all, as far as the limits
on paths allow.

- `rewriting.py` makes the body a function, which can then be called just once.
- `sequences.py` has what a loop can run over, and the lists that it fills.
- `plans.py` chooses the loops to roll, and `rolling.py` traces one between two markers.
- `extraction.py` moves what lies between the markers into a `while_loop`.
"""
