"""Plans the kernels of a program with axes, for the shapes and strides of one call.

Every kernel has the same form: its *outer* loop variables count the rows, and each row has loops
that reduce it or store it. A tensor is accessed at an offset plus a stride for each variable. So a
view costs nothing, as long as its index is an affine function of the variables.

1. From `planner.plan`, lowering.py asks for each output's value at an index, which each view passes
   on to its operand. At an input, accesses.py turns that index into strides.
2. Where the index would not be affine, index.py refines the loops and the lowering starts again.
   For y = cat([-x[..., 4:], x[..., :4]], -1), the row is *cut* into the regions 0:4 and 4:8. For a
   reshape of (3, 4) to 12, the loop of 12 is *split* into loops of 3 and 4.
3. A reduction that suits no row runs across the rows. It, and a node that refining does not help,
   gets a *buffer* from an earlier kernel. buffers.py chooses further ones, to keep kernels small.
4. planner.py gathers the stores that have the same outer loops and wait for equally many kernels.
   kernels.py makes a Launch of each such group, an elementwise one if it can.

A gather's index is a variable that the kernel computes once for each row, and it moves the loads
below it. Its derivative, a scatter-add, runs between two kernels, from buffers to a buffer.

Sizes and strides are symbolic (extents.py), and the operator reuses the plan for every call in
which the planner's comparisons of them come out the same.
"""
