"""The report's figures. Each function returns a `Plot`, or None if the run has no data for it."""
