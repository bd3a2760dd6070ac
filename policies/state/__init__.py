"""A pool's records, the job lifecycle, and the store that writes and journals them."""
