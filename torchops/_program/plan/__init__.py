"""Plans the kernels of a program with axes, for the shapes and strides of one call.

Every kernel has the same form: its *outer* loop variables count the rows, and each row has loops
that reduce it or store it. A tensor is accessed at an offset plus a stride for each variable. So a
view costs nothing, as long as its index is an affine function of the variables.

1. lowering.py asks for a node's value at an index, which each view passes on to its operand.
2. Where that index would not be affine, index.py refines the loops and the lowering starts again.
   For y = cat([-x[..., 4:], x[..., :4]], -1), the row is *cut* into the regions 0:4 and 4:8. For a
   reshape of (3, 4) to 12, the loop of 12 is *split* into loops of 3 and 4.
3. Where that does not help, or a reduction does not fit the rows, stores.py gives the node a
   *buffer*, which an earlier kernel fills. buffers.py chooses further ones, to keep kernels small.
4. planner.py gathers the stores that have the same outer loops, and kernels.py makes a Launch of
   each such group.

Sizes and strides are symbolic (extents.py), and the operator reuses the plan for every call in
which the planner's comparisons of them come out the same.
"""
