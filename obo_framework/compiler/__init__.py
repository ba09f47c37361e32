"""Compile rounds.

Dynamo traces only the two losses, to learn what they depend on (`guards`). The eager round is then
recorded once as ATen operations, with its loops kept as loops (`recorder`, `recording`). Repeated
work is removed (`simplify`), and Inductor compiles each straight stretch (`segments`, `kernels`).
A `program` runs the stretches, and `rounds` keeps one program for each case that the guards tell
apart. So no rule is written a second time for the compiler.
"""
