"""Where pickles of layers and models from release 0.1 look for their `Constraints`."""

from structlearn.labels.constraints import Constraints as Constraints
