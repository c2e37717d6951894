"""`make gpu-budgets`: what the GPU path launches at the published size, counted on the pretend device."""
