"""The processes that `platform up` starts on this machine, and the folder that holds their state.

`home` names the files, `lifecycle` starts and stops a cluster, `daemon` keeps it running, and `ray_node` runs
one Ray node for the daemon. Only the last two import Ray.
"""
