"""Sweeps that are kept on disk, so that an interrupted benchmark can resume."""

import hashlib
import time
from pathlib import Path
from typing import Any

import xarray as xr

import wqljax as wq


def stored_sweep(
    folder: Path, name: str, agent: Any, mdp: wq.FiniteMDP, **options: Any
) -> xr.Dataset:
    """`wq.sweep`, unless the folder holds its results."""
    request = repr((wq.__version__, agent, mdp._describe(), options))
    file = folder / f"{name}-{hashlib.sha256(request.encode()).hexdigest()[:8]}.nc"
    if not file.exists():
        began = time.perf_counter()
        wq.save_results(wq.sweep(agent, mdp, **options), file)
        print(f"{name}: {time.perf_counter() - began:.0f} s", flush=True)
    return wq.load_results(file)
