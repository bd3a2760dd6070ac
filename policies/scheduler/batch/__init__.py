"""Arrays, schedules, bulk events and the timers of live attempts."""
