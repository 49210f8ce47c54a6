"""From the notation of `ir` to machine code."""

import ctypes
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import llvmlite.binding as llvm

from ffd_lab.kernels.cpu import ir
from ffd_lab.kernels.cpu.plan import Plan

# It takes the plan, and then the address of the arguments, the thread's number and the phases.
Emit = Callable[[Plan, ir.Value, ir.Value, ir.Value], None]


class Program:
    """Machine code, which lives as long as this object."""

    def __init__(self, emit: Emit, plan: Plan) -> None:
        self._engine = llvm.create_mcjit_compiler(*_optimized(emit, plan))
        self._engine.finalize_object()
        self.address = self._engine.get_function_address("main")
        self.call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self.address)


compiled = lru_cache(256)(Program)


def assembly(emit: Emit, plan: Plan) -> str:
    """The code as text, for any target."""
    module, machine = _optimized(emit, plan)
    return machine.emit_assembly(module)


def _optimized(emit: Emit, plan: Plan) -> tuple[Any, Any]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = plan.target
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, jit=True
    )
    # A context of its own takes its types and constants with it when it goes.
    module = llvm.parse_assembly(ir.program(partial(emit, plan)), llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    # The code is vectorized and unrolled already.
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module, machine
