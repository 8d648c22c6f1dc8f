"""CPU identification, and environment variables that restrict every library to a SIMD instruction set."""

import platform
import re
from pathlib import Path

from llvmlite import binding

from sb3_accelq.cores import count_usable_cores


def _create_environment(numba_cpu: str, numba_features: str, torch: str, mkl: str, onednn: str) -> dict[str, str]:
    return {
        "NUMBA_CPU_NAME": numba_cpu,
        "NUMBA_CPU_FEATURES": numba_features,
        "ATEN_CPU_CAPABILITY": torch,
        "MKL_ENABLE_INSTRUCTIONS": mkl,
        "ONEDNN_MAX_CPU_ISA": onednn,
        "XLA_FLAGS": f"--xla_cpu_max_isa={mkl}",
    }


# Keyed by the value of `--vectors`. x86 only.
SIMD_ENVIRONMENTS = {
    "avx2": _create_environment("x86-64-v3", "+avx,+avx2,+fma", "avx2", "AVX2", "AVX2"),
    "sse": _create_environment("x86-64-v2", "+sse4.2", "default", "SSE4_2", "SSE41"),
}
_SIMD_NAMES = {"avx512f": "AVX-512", "avx2": "AVX2", "neon": "NEON"}


def describe_cpu(simd_limit: str | None) -> str:
    """Describe the available cores, the CPU model and its widest SIMD instruction set.

    :param simd_limit: the key of `SIMD_ENVIRONMENTS` that is in effect, if any
    :return: a one-line Markdown paragraph
    """
    cpuinfo, features, n_cores = Path("/proc/cpuinfo"), binding.get_host_cpu_features(), count_usable_cores()
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    simd = next((name for feature, name in _SIMD_NAMES.items() if features.get(feature)), "128-bit vectors")
    restriction = f", restricted to {simd_limit.upper()}" if simd_limit else ""
    name = f"{model[1] if model else platform.processor()} ({binding.get_host_cpu_name()})"
    return f"{n_cores} core{'s' * (n_cores > 1)} of {name}, with {simd}{restriction}\n\n"
