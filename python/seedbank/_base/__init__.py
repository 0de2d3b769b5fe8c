"""What every layer uses: arguments, ranks and launchers, orders and fingerprints."""
