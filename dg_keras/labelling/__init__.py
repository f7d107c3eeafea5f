"""The page on which a person marks images, and the verb `label`."""
