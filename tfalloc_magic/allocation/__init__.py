"""From settings and a snapshot to a plan, and from a plan to a capped process."""
