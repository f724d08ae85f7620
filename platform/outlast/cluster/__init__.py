"""The processes that `platform up` starts on this machine, and the folder that holds their state.

`home` names the files, `lifecycle` starts and stops a cluster, and `daemon` keeps it running. For the daemon,
`ray_node` runs one Ray node and `head` follows an existing cluster's head. Only the last three import Ray.
"""
