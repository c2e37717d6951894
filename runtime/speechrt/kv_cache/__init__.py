"""Storage for attention keys and values, and the plan that divides memory among the caches."""
