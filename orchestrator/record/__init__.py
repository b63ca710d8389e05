"""This package records and shows a run: its folder, progress display, report and trackers."""
