"""What the methods on weights share: finding matrices, parametrizing them, and calibrating."""
