"""One module per preset. `icnjax list` shows the first line of each module's docstring."""
