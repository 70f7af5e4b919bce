"""What a call of the model does besides returning a result, and what it remembers for the next call.

A *side effect* is any change that a call makes to a Python object: a new value for an attribute, an item in a
list, an entry in a cache. A *snapshot* of all that the model can reach is taken before each trace, so that
its side effects can be listed and undone. Each then has one of three fates.

It becomes *state* if it replaces or writes a tensor that keeps its shape and dtype. The graph takes the old
value as a further input and returns the new one, and the runtime carries it from call to call:

    def forward(self, x):                     def graph(x, state_total):
        self.total = self.total + x    ->         total = state_total + x
        return self.total * 2                     return total * 2, total

It is ignored if *call invariance* can be proven, which means that no later call gives another result because
of it. A counter that nothing reads and a cache of masks are such effects. Otherwise conversion fails, and the
error names the attribute.

- `snapshot.py` and `containers.py` list and undo changes to Python's objects.
- `side_effects.py` runs one call with its state as inputs, and notes what else it changed.
- `lift_state.py` decides each effect's fate.
- `call_invariance.py` makes the proof, with `abstract_value.py` and `value_numbering.py`.
"""
