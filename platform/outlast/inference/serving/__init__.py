"""Services: a user's class on Ray Serve, under the controller's grants and the platform's verdicts.

    supervisor      one per service: decides (`rota`), and takes the requests (`gateway`)
    host            one per replica: a Ray actor that holds the slot, and watches the replica
    replica         a Serve application of its own, pinned to its host's node; it dies with its host
    steward         one per cluster while any service runs: starts Serve, deploys, and cleans up

Serve cannot be told which of a deployment's replicas goes where, or which to stop. So each stands alone.
"""
