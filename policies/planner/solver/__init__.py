"""The joint planner's solver: arrays and compiled kernels. Importing `kernels` imports numba."""
