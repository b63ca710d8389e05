"""What a run leaves and shows: the run folder and the progress display."""
