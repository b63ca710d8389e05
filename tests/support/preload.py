"""What the ranks would each spend seconds importing."""

import gc
import os
import sys

for name in os.environ.get("BLOCKED_IMPORTS", "").split():
    sys.modules[name] = None

import torch._refs  # noqa: E402
import torch.utils.serialization  # noqa: E402, F401
from transformers import AutoConfig  # noqa: E402
from transformers.conversion_mapping import get_checkpoint_conversion_mapping  # noqa: E402

from strategies.skeleton import skeleton  # noqa: E402
from tests.support.runs import FAMILIES  # noqa: E402

get_checkpoint_conversion_mapping("llama")  # builds a table
for family in FAMILIES:
    skeleton(AutoConfig.for_model(family, num_hidden_layers=1))
gc.freeze()
