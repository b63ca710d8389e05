"""Which boxes of the whole model's parameters a rank holds.

Every kind of parallelism cuts parameters through `Weight.keep`, so the record of who holds what is
written in one place. Loading, saving, the gradient norm and the sums between copies all read it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from strategies.grid import Grid


@dataclass(frozen=True)
class Piece:
    """One box of a whole parameter, somewhere in a rank's own tensor."""

    size: tuple[int, ...]
    offset: tuple[int, ...]
    """Where it starts in the whole parameter."""
    at: tuple[int, ...]
    """Where it starts in the rank's tensor."""
    copies: frozenset[str] = frozenset({"tp"})
    """The axes along which other ranks hold the same box."""
    partial: frozenset[str] = frozenset()
    """Those of them along which each copy gets only a part of the gradient."""

    def of(self, tensor: Tensor) -> Tensor:
        """This piece of the rank's tensor, or of its gradient or moments."""
        return self._box(tensor, self.at)

    def of_whole(self, parameter: Tensor) -> Tensor:
        return self._box(parameter, self.offset)

    def _box(self, tensor: Tensor, start: tuple[int, ...]) -> Tensor:
        if tensor.shape == self.size:  # Slicing every gradient takes milliseconds of each step.
            return tensor
        return tensor[tuple(slice(at, at + n) for at, n in zip(start, self.size, strict=True))]

    def is_first_copy(self, grid: Grid) -> bool:
        """True on exactly one of the ranks that hold this box, which counts it in the norm."""
        return all(grid[axis].index == 0 for axis in self.copies)

    def copy_index(self, grid: Grid) -> tuple[int, int]:
        """Returns this rank's index among the ranks that hold this box, and their number."""
        index, count = 0, 1
        for group in (grid[axis] for axis in sorted(self.copies)):
            index, count = index * group.size + group.index, count * group.size
        return index, count

    def within(self, dim: int, span: range, new_start: int) -> "Piece | None":
        """What is left when only `span` of the rank's tensor stays, moved to `new_start`."""
        start = max(span.start, self.at[dim])
        stop = min(span.stop, self.at[dim] + self.size[dim])
        if start >= stop:
            return None
        return replace(
            self,
            size=_with(self.size, dim, stop - start),
            offset=_with(self.offset, dim, self.offset[dim] + start - self.at[dim]),
            at=_with(self.at, dim, new_start + start - span.start),
        )

    def shared_along(self, axis: str, *, partial: bool) -> "Piece":
        summed = self.partial | {axis} if partial else self.partial
        return replace(self, copies=self.copies | {axis}, partial=summed)


def _with(values: Sequence[int], dim: int, value: int) -> tuple[int, ...]:
    return (*values[:dim], value, *values[dim + 1 :])


class Weight:
    """A parameter of the whole model, and the pieces of it that this rank holds."""

    def __init__(self, name: str, shape: Sequence[int]) -> None:
        self.name = name
        self.shape = tuple(shape)
        self.slots: list[tuple[nn.Module, str]] = []  # several, if it is tied
        origin = (0,) * len(shape)
        self.pieces = [Piece(self.shape, origin, origin)]
        self.master: Tensor | None = None
        """In fp32, as is the step's gradient. Both are None where FSDP2 keeps them."""
        self.gradient: Tensor | None = None

    @property
    def parameter(self) -> nn.Parameter:
        module, attribute = self.slots[0]
        parameter: nn.Parameter = getattr(module, attribute)
        return parameter

    def put(self, tensor: Tensor) -> None:
        parameter = nn.Parameter(tensor, requires_grad=self.parameter.requires_grad)
        for module, attribute in self.slots:
            setattr(module, attribute, parameter)

    def keep(self, axis: str, dim: int, spans: Sequence[range], shared: Sequence[str] = ()) -> None:
        """Cuts the parameter, still on the meta device, down to `spans` of `dim` laid end to end.

        Other ranks along `axis` keep other spans, unless `shared[i]` names an axis along which they
        keep span `i` as well, and each compute a part of its gradient.
        """
        pieces, length = [], 0
        for index, span in enumerate(spans):
            for piece in self.pieces_within(dim, span, length):
                own = replace(piece, copies=piece.copies - {axis})
                sharers = shared[index] if shared else ""
                pieces.append(own.shared_along(sharers, partial=True) if sharers else own)
            length += len(span)
        self.pieces = pieces
        self.put(self.parameter.new_empty(_with(self.parameter.shape, dim, length)))

    def as_vector(self) -> None:
        """Turns a scalar into a vector of one, which broadcasts alike and can be sharded."""
        self.pieces = [replace(piece, size=(1,), offset=(0,), at=(0,)) for piece in self.pieces]
        self.put(self.parameter.new_empty(1))

    def pieces_within(self, dim: int, span: range, new_start: int = 0) -> list[Piece]:
        return [left for piece in self.pieces if (left := piece.within(dim, span, new_start))]

    def share(self, axis: str, *, partial: bool) -> None:
        self.pieces = [piece.shared_along(axis, partial=partial) for piece in self.pieces]

    def is_copied_along(self, axis: str) -> bool:
        return all(axis in piece.copies for piece in self.pieces)


class Weights:
    """The parameters of a model, each once, under the first name that the model gives it."""

    def __init__(self, model: nn.Module) -> None:
        by_id = {id(p): Weight(name, p.shape) for name, p in model.named_parameters()}
        self._by_slot: dict[tuple[nn.Module, str], Weight] = {}
        for module in model.modules():
            for attribute, p in module.named_parameters(recurse=False, remove_duplicate=False):
                by_id[id(p)].slots.append((module, attribute))
                self._by_slot[module, attribute] = by_id[id(p)]

    def __iter__(self) -> Iterator[Weight]:
        return iter(dict.fromkeys(self._by_slot.values()))

    def get(self, module: nn.Module, attribute: str = "weight") -> Weight | None:
        return self._by_slot.get((module, attribute))

    def at(self, module: nn.Module, attribute: str = "weight") -> Weight:
        return self._by_slot[module, attribute]

    def under(self, parent: nn.Module) -> list[Weight]:
        modules = set(parent.modules())
        return [weight for weight in self if any(module in modules for module, _ in weight.slots)]

    def drop(self, modules: Iterable[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
        """Swaps these modules' own parameters for zeros that take no memory, so they still run."""
        dropped = set(modules)
        zero = torch.zeros((), device=device, dtype=dtype)
        for module, attribute in [slot for slot in self._by_slot if slot[0] in dropped]:
            weight = self._by_slot.pop((module, attribute))
            weight.slots.remove((module, attribute))
            delattr(module, attribute)
            setattr(module, attribute, zero.expand(weight.shape))
