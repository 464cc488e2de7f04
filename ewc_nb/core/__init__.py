"""What a student reads: the estimators as plain loops, the penalty and one training run. It imports only torch."""
