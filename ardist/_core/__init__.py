"""The density of one event, and of batches of events, on arrays that have no labels.

`layout.Series` holds the arguments of one event, and `event.Event` adds the network and the head.
`batch.Events` holds the arguments with their batch axes, and maps any function of an `Event` over
them. This package uses `AbstractNetwork` and `AbstractHead`, and names no concrete network or head.
"""
