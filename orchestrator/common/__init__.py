"""Every other package may use these modules for storage and formatting."""
