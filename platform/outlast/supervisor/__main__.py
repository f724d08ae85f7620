"""`python -m outlast.supervisor JOB EPOCH`, the entry point of a job's Ray job."""

import asyncio
import os
import sys
import time

# Ray would hold back a broken connection to a worker for a second, hoping to learn why it broke.
os.environ.setdefault("RAY_timeout_ms_task_wait_for_death_info", "0")

from outlast.records import JobState
from outlast.supervisor.service import supervise
from outlast.supervisor.uplink import Superseded

try:
    outcome = asyncio.run(supervise(sys.argv[1], int(sys.argv[2])))
except Superseded:
    sys.exit(f"The job has ended, or has another supervisor. To see why: platform status {sys.argv[1]}")
if outcome is JobState.CANCELLED:
    # Ray's dashboard reads STOPPED only for a job that was stopped through Ray, as the controller now does.
    time.sleep(3)
sys.exit(outcome is JobState.FAILED)
