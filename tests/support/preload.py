"""Imports, once for all forked ranks, what each of them would spend seconds importing."""

import gc
import os
import sys

for name in os.environ.get("BLOCKED_IMPORTS", "").split():
    sys.modules[name] = None

from orchestrator.config.imports import without_unused_packages  # noqa: E402

with without_unused_packages():
    import sympy.tensor.tensor  # noqa: F401
    import torch._dynamo.repro.after_dynamo
    import torch._inductor.compile_fx
    import torch._refs
    import torch.utils.serialization  # noqa: F401
    from transformers import AutoConfig
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from strategies.meta_model import meta_model
    from tests.support.runs import FAMILIES

    get_checkpoint_conversion_mapping("llama")  # builds a table
    for family in FAMILIES:
        meta_model(AutoConfig.for_model(family, num_hidden_layers=1))
gc.freeze()
