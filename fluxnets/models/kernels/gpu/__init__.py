"""The recurrences as Triton kernels, for a GPU. Each is imported on first use, by `runtime.kernel_check`.

A program takes a few places through all steps of a block, with their state in registers. Offsets are 64-bit, since a
block may hold more than 2³¹ values. Sizes that vary from call to call are marked `do_not_specialize`, or Triton would
compile anew for some of them.
"""
