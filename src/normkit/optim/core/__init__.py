"""What the optimizers share: their base class, and the steps that they are composed of."""
