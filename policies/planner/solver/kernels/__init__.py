"""The solver's numba kernels. The entry point is `passes.run_pass`."""
