"""From what a Trident program says to the tasks that run it. `compiler.py` runs these in order.

1. `logical`: one frozen node for each operation in the program.
2. `rewrites`: from one logical plan to another.
3. `lowering/`: from each node to the steps that carry it out, which make the `physical` plan.
4. `planner`: fuses steps into stages, drops unused fields, and wires the stages together.
"""
