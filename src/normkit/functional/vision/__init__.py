"""The formulas over feature maps, ``(batch, channels, ...)``.

They take input that is float32 or wider already, and leave checks and running state to the layers.
Those that go through ``dispatch`` may take a kernel, and so get their input in its own type.
"""
