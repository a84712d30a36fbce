import os
import signal
import sys
import time

from harness.expect import finds, passes
from harness.models import batch, fit, trainable

RULE = "run/crashed"


@finds(RULE, "in the forward of step 6", "RuntimeError", crashes=True)
def test_exception_in_a_forward():
    model, optimizer = trainable()
    fit(model, optimizer)
    model(batch()[1])  # here


@finds(RULE, "SIGKILL", "backward of step 6", "never returned", crashes=True)
def test_killed_inside_backward():
    model, optimizer = trainable()
    fit(model, optimizer)
    loss = model(batch()[0]).sum()
    time.sleep(0.5)  # for the supervisor to read the process's memory
    loss.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    loss.backward()  # here


@finds(RULE, "status 3", crashes=True)
def test_exit_with_a_failing_status():
    fit(*trainable())
    sys.exit(3)  # here


@passes(RULE)
def test_exception_that_the_job_handles():
    model, optimizer = trainable()
    try:
        model(batch()[1])
    except RuntimeError:
        fit(model, optimizer)


@finds("run/crashed", "CUDA_LAUNCH_BLOCKING=1", crashes=True)
def test_an_error_that_a_device_reports_late():
    fit(*trainable())
    raise RuntimeError("CUDA error: an illegal memory access was encountered")  # here
