"""Events record what happened, in order. They state facts, and leave conclusions to the analysis.

A call is written before it runs, and a `Return` or `Raise` on the same thread closes it. The events
in between happened inside the call, which is then the "current" call. A field that is named after a
definition holds its id, and a set of parameters is a `ParameterSet` id.
"""

# ruff: noqa: F403
from .calls import *
from .data import *
from .endings import *
from .graphs import *
from .memory import *
from .restores import *
from .samples import *
from .setup import *
from .stream import *
from .supervisor import *
from .training import *
