"""Networks: models that give one loss for each example, and know nothing of domains."""
