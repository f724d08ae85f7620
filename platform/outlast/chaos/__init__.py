"""`platform chaos`: a job's result with and without faults, on a cluster that exists only for that.

sandbox.py is the cluster, target.py watches one job on it, and faults.py harms that job. trial.py plans the
runs. The probe (probe/, read by traces.py) sees inside any script, and findings.py says what it all shows.
"""

from outlast.chaos.faults import FAULTS
from outlast.chaos.report import Report
from outlast.chaos.trial import Options, run_trial

__all__ = ["FAULTS", "Options", "Report", "run_trial"]
