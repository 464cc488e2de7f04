"""The Fisher and EWC for anyone's model, and fast."""
