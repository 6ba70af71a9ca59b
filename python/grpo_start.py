"""What `python -c` runs: makes modules of the sources that the binary hands over, and calls the last one's `main`."""

import sys

# Otherwise a `json.py` or a `wandb` folder beside the recipe would be imported in place of the real one.
sys.path[:] = [folder for folder in sys.path if folder]

import json
import os
import types

for name, source in json.loads(os.environ.pop("GRPO_MODULES")):
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, f"<{name}>", "exec"), module.__dict__)  # noqa: S102
module.main()
