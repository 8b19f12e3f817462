"""Reads a kernel's sm_86 machine code, and counts the clocks that a warp asks of each pipe.

An SM has four quarters. Each issues one instruction a clock for its own warps, and has its own
pipes, except that all four share the path to shared memory and L1. Clocks here are a quarter's.
"""

from __future__ import annotations

import math
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Container
from functools import cache
from pathlib import Path
from typing import NamedTuple

import triton

# Opcodes by pipe, with the clocks that each holds it: 32 lanes over the pipe's width in NVIDIA's
# table of throughputs. Any other opcode, such as FFMA or a branch, takes only its issue slot.
_PIPES = {
    ("integer", 2): "IADD3 LOP3 PLOP3 SHF PRMT LEA SEL FSEL MOV ISETP FSETP IMNMX FMNMX IABS I2FP",
    ("float16", 2): "HFMA2 HADD2 HMUL2 HMNMX2 HSETP2 IMAD IDP",  # integer products share this pipe
    ("special", 8): "MUFU I2F F2I F2F F2FP I2I I2IP FRND POPC FLO",
}
_PIPE_OF = {name: pipe for pipe, names in _PIPES.items() for name in names.split()}
_ACCESSES = {"LDS", "STS", "LDSM", "LDG", "STG", "LDGSTS", "LDL", "STL", "SHFL"}
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ +)?([\w.]+)([^;]*);")

Clocks = Counter[str]
"""By pipe. "issue" is the number of instructions, and "operations" counts the tensor cores'."""


class Instruction(NamedTuple):
    opcode: str
    target: int | None  # of a branch, as an index
    goes_on: bool  # the next instruction may follow it

    @property
    def clocks(self) -> Clocks:
        name, *suffixes = self.opcode.split(".")
        clocks = Counter(issue=1)
        if name in ("HMMA", "IMMA"):
            rows, depth = re.findall(r"^(16|8)8(\d+)$", suffixes[0])[0]
            clocks["operations"] = 2 * int(rows) * 8 * int(depth)
            # Operations a clock. GeForce cards halve the rate for float32 sums.
            rate = 64 if "TF32" in suffixes else 128 if "F32" in suffixes else 256
            clocks["tensor"] = clocks["operations"] // (512 if name == "IMMA" else rate)
        elif name in _ACCESSES:  # 128 bytes a clock for the whole SM, without bank conflicts
            words = {"128": 4, "4": 4, "64": 2, "2": 2}
            clocks["shared"] = 4 * max(words.get(suffix, 1) for suffix in ["", *suffixes])
        elif name in _PIPE_OF:
            pipe, clocks[pipe] = _PIPE_OF[name]
        return clocks


class Loop(NamedTuple):
    head: int
    tail: int  # the branch back to the head


class Code:
    """One kernel, from the output of `cuobjdump -res-usage -sass`.

    Where the code branches, the longer way is counted, however seldom it is taken.
    """

    def __init__(self, listing: str) -> None:
        self.registers, self.spilled_bytes, self.shared_bytes = (
            int(re.findall(rf"{name}:(\d+)", listing)[0]) for name in ("REG", "STACK", "SHARED")
        )
        self._instructions = [_instruction(*parts) for parts in _INSTRUCTION.findall(listing)]
        self.turn, self.around = cache(self._turn), cache(self._around)
        jumps = [(each.target, i) for i, each in enumerate(self._instructions)]
        loops = [Loop(head, tail) for head, tail in jumps if head is not None and head < tail]
        self._nest = [loop for loop in loops if self.turn(loop)["tensor"]]
        # The innermost loops that use the tensor cores.
        self.loops = [a for a in self._nest if not any(_holds(a, b) for b in self._nest)]

    @classmethod
    def of(cls, cubin: bytes) -> Code:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin)
            return cls(disassemble(file.name))

    def outer(self, loop: Loop) -> Loop:
        """The loop that holds this one."""
        return max((each for each in self._nest if _holds(each, loop)), key=lambda each: each.head)

    def _turn(self, loop: Loop) -> Clocks:
        return self._way(*loop)

    def _around(self, loop: Loop, within: Loop | None = None) -> Clocks:
        """All else that a warp runs, in the kernel or in one turn of an outer loop.

        That is once through other loops, but not through those of `loops` that it can skip.
        """
        exits = [i for i, each in enumerate(self._instructions) if each.opcode == "EXIT"]
        first, last = within or (0, exits[-1])
        others = {each.head for each in self.loops}
        way = self._way(first, last, others - {loop.head}, loop.head)
        assert way["tensor"] >= self.turn(loop)["tensor"], "no way forward leads through the loop"
        return way - self.turn(loop)

    def _way(self, first: int, last: int, avoid: Container[int] = (), via: int = -1) -> Clocks:
        """The clocks of the longest way forward between two instructions, if there is one."""
        best = {first: (0.0, -1)}  # the length of a way to each instruction, and the one before it
        for i in range(first, last):
            if i in best:
                each = self._instructions[i]
                length = best[i][0] + 1 - 1e6 * (i in avoid) + 1e9 * (i == via)
                for to in (i + 1 if each.goes_on else None, each.target):
                    if to is not None and to > i and length > best.get(to, (-math.inf,))[0]:
                        best[to] = length, i
        clocks: Clocks = Counter()
        while last in best:
            clocks.update(self._instructions[last].clocks)
            last = best[last][1]
        return clocks


def _instruction(guard: str, opcode: str, operands: str) -> Instruction:
    name = opcode.split(".")[0]
    jumps = name == "BRA" or (name == "CALL" and guard)  # ptxas leaves some loops by a call
    conditional = bool(guard) or "," in operands or opcode != name
    target = int(operands.split()[-1], 16) // 16 if jumps else None
    return Instruction(opcode, target, conditional or name not in ("BRA", "EXIT"))


def _holds(outer: Loop, inner: Loop) -> bool:
    return outer.head <= inner.head and inner.tail < outer.tail


def disassemble(path: str, *options: str, code: bool = True) -> str:
    tools = triton.knobs.nvidia
    command = [tools.cuobjdump.path, "-res-usage", *["-sass"] * code, *options, path]
    nearby = {"PATH": str(Path(tools.nvdisasm.path).parent)}  # cuobjdump runs nvdisasm
    return subprocess.run(command, capture_output=True, text=True, check=True, env=nearby).stdout
