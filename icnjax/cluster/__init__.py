"""Multi-process training. Only the primary process accesses the run directory."""

# `__all__` lists the documented names. The aliases export the others to the rest of icnjax.
from icnjax.cluster.communication import (
    check_equal_across_processes as check_equal_across_processes,
)
from icnjax.cluster.communication import elect_primary_process as elect_primary_process
from icnjax.cluster.communication import is_primary_process as is_primary_process
from icnjax.cluster.communication import run_on_primary as run_on_primary
from icnjax.cluster.connection import connect

__all__ = ["connect"]
