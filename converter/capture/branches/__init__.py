"""Python's `if` on a dynamic size or on a tensor's value, as one graph that is right for both outcomes.

A tracer runs Python once, so it would see only the outcome that the example gives. Here each such branch is a
*fork*, and its two outcomes are its *arms*. The explorer traces one arm to the end of the module's call that
the branch is in, and then the other. What Python holds at that point (the result, and the callers' variables)
is a *frame state*. If the two states differ only in tensors and sizes, they are *merged*: each pair of
tensors becomes one, by *if-conversion*, and the trace goes on once.

    y = layer(x) if x.shape[0] > 2 else layer(x * 2)

becomes

    y = layer(where(x.shape[0] > 2, x, x * 2))

`layer` appears once, because both arms call it at the same line. Where arms cannot be merged, as when they
return tensors of different ranks, a branch on a size keeps the example's arm and refuses other sizes, and a
branch on a value is an error.

- `explorer.py` runs the model once for each arm, and decides where arms are merged.
- `effects/frame_state.py` and `merge_states.py` find which values differ between the arms.
- `terms.py` turns each arm's nodes into pure expressions, in which common work is shared.
- `equivalence.py` proves that one arm's work would do for both, and `if_conversion.py` writes the graph.
"""
