"""The scheduler decides which requests' tokens each step computes. Start at `Scheduler.step`."""
