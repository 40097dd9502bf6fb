"""The listing of a traced step, with the user's names for its tensors."""

from torch import fx

from trtrnn.cell.printing import describe
from trtrnn.cell.program import Matrix, Value
from trtrnn.cell.pytorch.guard import reachable_tensors
from trtrnn.cell.pytorch.tracing import Step, Trace


def describe_trace(step: Step, trace: Trace) -> str:
    signature, f = trace.signature, trace.lowering
    paths = {id(tensor): path for path, tensor in reachable_tensors(step, trace.calls).items()}
    names = [
        *_numbered("x", len(signature.sequences)),
        *["padding"] * signature.has_padding,
        *["resets"] * signature.has_resets,
        *_numbered("state", len(signature.states)),
        *_numbered("init", len(trace.initial_states)),
        *(paths.get(id(tensor), "tensor") for tensor in trace.closure.originals),
    ]
    sources = dict(zip(trace.sources, names, strict=True))

    def name_of(node: fx.Node) -> str:
        """Name an operand by the tensors that it is computed from, once for each call."""
        used = ", ".join(sources[each] for each in sources if each in f.weights.needed_for([node]))
        return sources.get(node) or (f"from({used})" if used else "literal")

    labels: dict[Value | Matrix, str] = {
        **{each: name for each, name in sources.items() if isinstance(each, Value)},
        **{value: name_of(node) for value, node in f.constants.items()},
        **{matrix: name_of(node) for matrix, node in f.matrices.items()},
    }
    return describe(trace.program, labels)


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}{number}" for number in range(count)]
