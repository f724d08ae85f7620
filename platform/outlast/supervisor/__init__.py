"""One job's supervisor: membership, verdicts and recovery.

`coordinator` decides, from what it is told and the time. `fleet` acts on Ray, and `uplink` on the controller.
"""
