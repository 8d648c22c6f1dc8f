"""Adds SBX's SAC to the zoo as `sbx_sac` when it is listed in `--gym-packages`."""

import sbx
from rl_zoo3 import ALGOS

ALGOS["sbx_sac"] = sbx.SAC
