"""A comparison's runs, the verdicts drawn from them, and how they are stored and shown."""
