"""The guards find steps that spike and GPUs that compute wrong numbers, by replaying steps."""
