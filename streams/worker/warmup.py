"""Compiles the scheduler's kernels, or loads them from numba's cache. `python -m streams.worker.warmup` fills it."""


def compile_scheduler_kernels() -> None:
    """Compile the kernels at startup, because compiling in the first round would trigger the slow-round fallback."""
    from policies.planner import factory
    from policies.scheduler import kernel_warmup as scheduler_warmup

    scheduler_warmup.compile_scheduler_kernels()
    factory.warm_up_solver()


if __name__ == "__main__":
    compile_scheduler_kernels()
