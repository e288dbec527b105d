"""Says how many workers each role needs. Nothing here affects routing.

`traffic` records what is asked of a model, with the ages that `reuse` finds, and `demand` condenses a window
of that. `queueing` predicts how a fleet would cope, and `needs` finds the smallest that would. `model_sizing`
corrects that by the `lateness` that it sees and makes it `steady`. The `advisor` does so for every model, and
`service` runs it on the event loop.
"""
