"""Events: what happened, in order. They state facts and never judge.

A call is written before it runs, and a `Return` or `Raise` on the same thread closes it. Whatever
lies between happened inside the call. Fields named after a definition hold its id, and sets of
parameters are `ParameterSet` ids.
"""

# ruff: noqa: F403
from .calls import *
from .data import *
from .endings import *
from .graphs import *
from .memory import *
from .samples import *
from .stream import *
from .supervisor import *
from .training import *
