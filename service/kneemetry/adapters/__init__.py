"""One module per third-party library whose private names are used. No other module uses such names."""
