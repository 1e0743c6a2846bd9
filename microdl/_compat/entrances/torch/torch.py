"""What `import torch` finds in a child of a process in which microdl stands in for PyTorch."""

import importlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[4]))  # the parent may have found microdl in its working folder
importlib.import_module("microdl._compat.alias").enter(__name__)
