"""The photo album of the CNN-AIS paper: an antibody classifier that grows without training."""

from icnjax.applications.album.album import Album
from icnjax.applications.album.assignment import Placement

__all__ = ["Album", "Placement"]
