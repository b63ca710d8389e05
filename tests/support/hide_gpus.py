"""The fork server imports this first, as its processes are for the CPU alone.

Some libraries touch CUDA as they are imported, and a forked process then fails at its first call.
"""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""
