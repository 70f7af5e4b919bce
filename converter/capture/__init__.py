"""From a model to a graph of plain ATen operators and real weights.

Other packages import from here, and from no module within. `pipeline.py` has the steps in order.
"""

from .diagnostics.allocation_check import check_allocatable
from .diagnostics.explain import run_eagerly
from .effects.abstract_value import AbstractValue, Reader
from .effects.lift_state import initial_bytes
from .effects.snapshot import restoring
from .inputs.parse import WithCalls, as_input, bind, read_dtype, read_inputs, split_arguments
from .inputs.profiles import Profiles
from .inputs.record import Recording, record
from .inputs.spec import Inputs
from .make_fx.cuda_on_cpu import on_cpu
from .make_fx.source_location import user_line
from .model.clone import formats_in, private_copy
from .model.fake_quant import observing
from .model.identity import as_it_is, mark_altered, running
from .model.method_adapter import Adapter, as_module
from .model.torchscript import as_python
from .normalize.runtime_asserts import emit_condition
from .overrides.interpolate import rescale
from .pipeline import capture
from .result import Capture
from .select_outputs import keep_outputs

__all__ = [
    "AbstractValue",
    "Adapter",
    "Capture",
    "Inputs",
    "Profiles",
    "Reader",
    "Recording",
    "WithCalls",
    "as_input",
    "as_it_is",
    "as_module",
    "as_python",
    "bind",
    "capture",
    "check_allocatable",
    "emit_condition",
    "formats_in",
    "initial_bytes",
    "keep_outputs",
    "mark_altered",
    "observing",
    "on_cpu",
    "private_copy",
    "read_dtype",
    "read_inputs",
    "record",
    "rescale",
    "restoring",
    "run_eagerly",
    "running",
    "split_arguments",
    "user_line",
]
