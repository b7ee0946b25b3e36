"""What helps a person to answer a request: prefixes, forecasts, previews and notifications."""
