"""Compiling each layer with `torch.compile`, as one graph wherever the layer allows it.

Compiled code belongs to a layer's class and sizes. So all layers of a kind share it, and so do the
later plans of the same process.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from strategies import compiler_internals, hooks
from strategies.layout import Layout
from strategies.recompute import checkpointed
from strategies.stage import Stage
from strategies.verify.failures import FAILURES, describe

_HAS_GRAPH_BREAKS: set[tuple[Any, ...]] = set()
"""The kinds of layer that did not compile as one graph, which is then not tried again."""


def compile_layers(stage: Stage) -> None:
    """This also applies the layout's recompute, which belongs inside a layer's one graph."""
    compiler_internals.configure()
    for axis in ("tp", "cp"):
        if stage.grid[axis].size > 1:
            compiler_internals.register_group(stage.grid[axis])
    for layer in stage.layers:
        hooks.replace_forward(layer, _compiled_forward(stage, layer))


def _compiled_forward(stage: Stage, layer: nn.Module) -> Callable[..., Any]:
    layout, kernels = stage.grid.layout, stage.kernels
    # Packed rows have one length. Otherwise the length becomes dynamic at its first change.
    dynamic = False if kernels.packed and kernels.fused_attention else None
    eager = checkpointed(layer.forward, layout)
    one_graph = torch.compile(eager, fullgraph=True, dynamic=dynamic)
    with_breaks = _in_several_graphs(layer.forward, layout, dynamic)
    kind = tuple(map(type, layer.modules())), layout, kernels
    # EP reads its token counts on the host, zero-bubble keeps tensors for later, and TP reseeds.
    reseeds = layout.tp > 1 and kernels.has_dropout
    if layout.ep > 1 or layout.pp_schedule == "zero_bubble" or reseeds:
        _HAS_GRAPH_BREAKS.add(kind)

    def forward(*args: Any, **kwargs: Any) -> Any:
        # An evaluation is brief, and would need graphs of its own.
        if not torch.is_grad_enabled() or "compiled layers" in FAILURES:
            return eager(*args, **kwargs)
        if kind not in _HAS_GRAPH_BREAKS:
            try:
                return one_graph(*args, **kwargs)
            except compiler_internals.COMPILE_ERRORS:
                _HAS_GRAPH_BREAKS.add(kind)
        try:
            return with_breaks(*args, **kwargs)
        except compiler_internals.COMPILE_ERRORS as error:
            FAILURES["compiled layers"] = describe(error)
        return eager(*args, **kwargs)

    return forward


def _in_several_graphs(
    forward: Callable[..., Any], layout: Layout, dynamic: bool | None
) -> Callable[..., Any]:
    compiled = torch.compile(forward, dynamic=dynamic)
    if max(layout.tp, layout.cp, layout.ep) > 1:
        # A rank that began the layer again would repeat collectives that the others have done.
        compiled = compiler_internals.eager_where_it_fails(compiled)
    if layout.recompute == "selective":
        # Inductor reuses its buffers, and would overwrite the results that `checkpoint` keeps.
        layout = replace(layout, recompute="full")
    # `checkpoint` goes outside, as a graph break inside it would leave the whole layer uncompiled.
    return checkpointed(compiled, layout)
