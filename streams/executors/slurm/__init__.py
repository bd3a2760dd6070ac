"""The Slurm bridge: mirrors a cluster into a pool, and changes only the begin times of jobs that opted in."""
