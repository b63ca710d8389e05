"""This package finds the data files, and streams the records that they hold."""
