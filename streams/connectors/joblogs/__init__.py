"""Converts the job logs of other schedulers to event files for `lowtide simulate`."""
