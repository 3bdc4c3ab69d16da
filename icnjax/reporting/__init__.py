"""HTML reports, plots and tables. A run's report is built from its run directory alone."""
