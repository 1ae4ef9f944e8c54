"""What keeps a rewritten model right in the checkpoints that other libraries write and read.

``recipe`` is what the modules remember of their rewrites. ``state_dicts`` puts it into every state
dict, and ``stock`` into the folders of ``save_pretrained``. ``normkit.load`` opens both.
"""
