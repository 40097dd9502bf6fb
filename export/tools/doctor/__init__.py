"""What this machine has, and whether each route gives right results on it. Internal to trtrnn."""
