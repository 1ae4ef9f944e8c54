"""The first stage of linking: finding candidate concepts by spelling and by meaning."""
