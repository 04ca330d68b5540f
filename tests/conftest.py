"""Fixtures that make the kernel generator compile less. Neither changes a bit of any result."""

import dataclasses

import pytest

from wqljax.engines.kernel import cpu


@pytest.fixture
def quick_kernels(monkeypatch):
    """Compile the step loop without lanes or optimisation, for a test of few steps in all."""
    compile = cpu.compile
    monkeypatch.setattr(cpu, "compile", lambda traced, is_hot: compile(traced, is_hot=False))


@pytest.fixture
def kernels_without_lanes(monkeypatch):
    """Compile only the optimised code for one run, for a test of long runs in narrow batches."""
    compile, target = cpu.compile, dataclasses.replace(cpu.host(), width=1)

    def without_lanes(traced, is_hot):
        return cpu.CpuKernel(traced, target) if is_hot else compile(traced, is_hot=False)

    monkeypatch.setattr(cpu, "compile", without_lanes)
