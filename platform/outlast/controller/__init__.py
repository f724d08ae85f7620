"""The controller: one process for each cluster, which holds the queue, the node states and the HTTP API.

`grants`, `fleet` and `supervision` decide. `jobs` records what happens to jobs, in `store`. `api` serves
them. `loop` observes Ray through `ray_link` and carries the decisions out. `warden` does the same for
the health of nodes, with `examiner` to run checks and `standing` to say what a node's record means.
"""
