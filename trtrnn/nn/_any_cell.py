"""A layer made of any cell.

Pickles store the names of this module and its class, so they must not change.
"""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtrnn.cell.pytorch.signature import flatten
from trtrnn.nn.cell_states import cell_step, zero_state
from trtrnn.nn.resets import checked_resets, for_direction
from trtrnn.ops import scan
from trtrnn.ops.arguments import check_rates, check_sizes, check_tensor
from trtrnn.ops.lengths import Lengths


class Recurrent(nn.Module):
    """Runs a cell over sequences on native kernels, with the conventions of `torch.nn.LSTM`.

    A cell is a module like `torch.nn.LSTMCell`: `cell(x, state)` returns the next state, whose
    first tensor is the output. It may also return `(output, state)`. The state starts as zeros,
    unless the cell has a method `initial_state(batch)`.

    Args:
        cell: a class or a function, which is called as `cell(input_size, hidden_size, **options)`
            for each layer and direction. Or a cell itself, of which the others are fresh copies.
        input_size, hidden_size: needed only with a class or a function.
        dropout: the rate for the outputs of each layer but the last.
    """

    def __init__(
        self,
        cell: nn.Module | Callable[..., nn.Module],
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        *,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        name, directions = type(self).__name__, 2 if bidirectional else 1
        if not callable(cell):
            kind = type(cell).__name__
            raise TypeError(f"{name}: cell must be a module, a class or a function, got {kind}")
        check_sizes(name, num_layers=num_layers)
        check_rates(name, dropout=dropout)
        self.num_layers, self.bidirectional = num_layers, bidirectional
        self.batch_first, self.dropout = batch_first, dropout
        self.input_size = input_size or getattr(cell, "input_size", None)
        self.hidden_size = hidden_size or getattr(cell, "hidden_size", 0)
        if isinstance(cell, nn.Module):
            self._check_copies(options)
            cells = [cell, *(_fresh_copy(cell) for _ in range(num_layers * directions - 1))]
        else:
            check_sizes(name, input_size=input_size, hidden_size=hidden_size)  # type: ignore[arg-type]
            sizes = [input_size, *[directions * self.hidden_size] * (num_layers - 1)]
            cells = [cell(n, hidden_size, **options) for n in sizes for _ in range(directions)]
        self.cells = nn.ModuleList(cells)
        """The cell of each layer and direction, in the order of the state's first axis."""
        self._zero_state: Any = None

    def _check_copies(self, options: dict[str, Any]) -> None:
        if options:
            raise TypeError(f"Recurrent: {', '.join(options)} cannot be passed to a ready cell")
        output_size = self.hidden_size and self.hidden_size * (2 if self.bidirectional else 1)
        if self.num_layers > 1 and self.input_size != output_size:
            raise ValueError(
                f"Recurrent: a copy of the cell takes {self.input_size} inputs, and a layer gives "
                f"{output_size}. Pass the cell's class, input_size and hidden_size instead."
            )

    def forward(
        self,
        input: Tensor,
        hx: Any = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Return the last layer's outputs, and the final state.

        Args:
            input: (time, batch, input_size), or (batch, time, input_size) with `batch_first`.
            hx: the initial state, nested as the cell's. Its tensors are (layers * directions,
                batch, ...), as the final state's are.
            lengths: the length of each row. Past it the state is kept, and the outputs are zero.
            resets: a mask with the first two axes of `input`. Where it is not 0 a new episode
                starts, which in both directions begins from `hx`.
        """
        x = self._time_first(input)
        if resets is not None:
            resets = checked_resets(type(self).__name__, resets, x, self.batch_first)
        directions, finals = (False, True) if self.bidirectional else (False,), []
        cells = [*self.cells]
        for layer in range(self.num_layers):
            if layer > 0 and self.training and self.dropout:
                x = nn.functional.dropout(x, self.dropout)
            outputs = []
            for reverse in directions:
                index = layer * len(directions) + reverse
                step, xs = self._step_and_inputs(cells[index], x, lengths)
                final, y = scan(
                    functools.partial(cell_step, step),
                    self._initial_state(cells[index], index, x, hx),
                    xs,
                    reverse=reverse,
                    lengths=lengths,
                    resets=for_direction(resets, reverse),
                )
                finals.append(final)
                outputs.append(y)
            x = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
        return x.transpose(0, 1) if self.batch_first else x, _stacked(finals)

    def _step_and_inputs(self, cell: Any, x: Tensor, lengths: Lengths | None) -> tuple[Any, Tensor]:
        """Return what to call at each step and its inputs. A subclass may work on all of x here."""
        return cell, x

    def _time_first(self, input: Tensor) -> Tensor:
        check_tensor(name := type(self).__name__, "input", input)
        if input.dim() < 3 or (input.dim() == 3 and self.input_size not in (None, input.shape[2])):
            axes = "batch, time" if self.batch_first else "time, batch"
            raise ValueError(
                f"{name}: input must be ({axes}, {self.input_size or 'size'}), "
                f"got {tuple(input.shape)}"
            )
        return input.transpose(0, 1) if self.batch_first else input

    def _initial_state(self, cell: Any, index: int, x: Tensor, hx: Any) -> Any:
        if hx is not None:
            return pytree.tree_map(functools.partial(self._part_of, index, x.shape[1]), hx)
        if hasattr(type(cell), "initial_state"):
            return cell.initial_state(x.shape[1])
        self._find_zero_state([*map(operator.index, x.shape[2:])], x.dtype, x.device)
        return self._zero_state.for_batch(x, next(cell.parameters(), x).dtype)

    def _find_zero_state(self, sizes: list[int], dtype: torch.dtype, device: torch.device) -> None:
        if self._zero_state is None:
            x = torch.empty(0, 0, *sizes, dtype=dtype, device=device)
            self._zero_state = zero_state(self.cells[0], x, self.hidden_size)

    # Dynamo must call this method instead of tracing it, since its trials of the cell may raise.
    _find_zero_state._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def _part_of(self, index: int, batch: int, state: Tensor) -> Tensor:
        check_tensor(name := type(self).__name__, "hx", state)
        if state.shape[:2] != (len(self.cells), batch):
            raise ValueError(
                f"{name}: hx must be (layers * directions, batch, ...) = "
                f"({len(self.cells)}, {batch}, ...), got {tuple(state.shape)}"
            )
        return state[index]

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "batch_first": False, "dropout": 0, "bidirectional": False}
        given = {name: getattr(self, name) for name in defaults}
        return ", ".join(f"{name}={v}" for name, v in given.items() if v != defaults[name])


def _stacked(states: list[Any]) -> Any:
    """Join the states of all layers and directions along a new first axis."""
    tensors, structures = zip(*[flatten(state, "the state") for state in states], strict=True)
    return structures[0].nest([torch.stack(parts) for parts in zip(*tensors, strict=True)])


def _fresh_copy(cell: nn.Module) -> nn.Module:
    """Copy a cell, and draw its parameters anew where its modules know how."""
    fresh = copy.deepcopy(cell)
    for module in reversed(list(fresh.modules())):
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    return fresh
