"""`kneemetry train`: fine-tuning and baseline training on a site's data set."""
