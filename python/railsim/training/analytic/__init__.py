"""A step's time in closed form. The search ranks plans by it, and tests check the engine by it."""
