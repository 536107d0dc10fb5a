"""The background tasks: measuring, sending, shadow runs and the sweeper."""
