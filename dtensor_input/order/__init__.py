"""Position -> index: permutations, samplers and schedules."""
