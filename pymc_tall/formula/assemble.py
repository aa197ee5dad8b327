"""Turn scalar expressions into a program for the kernels, and back."""

from collections.abc import Collection, Sequence

import numpy as np

from pymc_tall.formula.expressions import Expr, constant, make, walk
from pymc_tall.formula.operations import Op
from pymc_tall.formula.program import FOREIGN_FUNCTIONS, Program


def assemble(outputs: Sequence[Expr], same: Collection[Expr] | None = None) -> Program:
    """Order the operations, and give each a register that is used again once it is free.

    Arguments that are the ``same`` in all rows, and all that follows from them and from constants,
    come first and keep their registers.
    """
    steps: list[tuple[Op | str, tuple[Expr, ...], float, Expr | None]] = []
    positions: dict[Expr, list[int]] = {}
    for position, output in enumerate(outputs):
        positions.setdefault(output, []).append(position)
    for expr in walk(outputs):
        steps.append((expr.op, expr.args, float(expr.payload or 0), expr))
        steps += [(Op.OUTPUT, (expr,), position, None) for position in positions.get(expr, [])]

    once: set[Expr | None] = set()
    for op, args, _, result in steps if same is not None else ():
        if result and (result in (same or ()) or op == Op.CONSTANT or args and once >= set(args)):
            once.add(result)
    steps.sort(key=lambda step: step[3] not in once)

    last_use = {
        arg: k for k, (_, args, _, _) in enumerate(steps) for arg in args if arg not in once
    }
    code = np.zeros((len(steps), 6), np.int64)
    registers: dict[Expr, int] = {}
    free: list[int] = []
    n_registers = 0
    for k, (op, args, _, result) in enumerate(steps):
        code[k, 0] = op
        sources = [registers[arg] for arg in args]
        code[k, 2:] = sources + (sources[-1:] or [0]) * (4 - len(sources))
        if result is not None:  # before freeing: a loop whose arrays overlap is not vectorised
            if not free:
                free.append(n_registers)
                n_registers += 1
            code[k, 1] = registers[result] = free.pop()
        free += [registers[arg] for arg in dict.fromkeys(args) if last_use.get(arg) == k]
    numbers = np.array([number for _, _, number, _ in steps], float)
    return Program(code, numbers, n_registers, len(outputs), len(once))


def disassemble(program: Program, columns: Sequence[Expr], arguments: Sequence[Expr]) -> list[Expr]:
    """Run a program on expressions, and return its outputs."""
    registers: dict[int, Expr] = {}
    outputs: dict[int, Expr] = {}
    for (code, to, *sources), number in zip(program.code.tolist(), program.numbers.tolist()):
        if (op := Op(code)) == Op.OUTPUT:
            outputs[int(number)] = registers[sources[0]]
        elif op == Op.CONSTANT:
            registers[to] = constant(number)
        elif op in (Op.COLUMN, Op.ARGUMENT):
            registers[to] = (columns if op == Op.COLUMN else arguments)[int(number)]
        else:
            key = int(number) if op == Op.FOREIGN else None
            count = op.n_inputs if key is None else FOREIGN_FUNCTIONS[key][1]
            registers[to] = make(op, *(registers[k] for k in sources[:count]), payload=key)
    return [outputs[k] for k in range(program.n_outputs)]
