"""The attentions, a file for each paper. The parent package holds what they share."""
